"""Internal: what `run`, `check` and `bench` do."""
