"""Internal: workers on a Ray cluster."""
