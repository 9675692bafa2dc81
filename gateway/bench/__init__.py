"""Internal: the load tester."""
