"""Internal: another server as a worker."""
