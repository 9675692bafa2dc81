"""Internal: a proxy that merges requests to a server that already runs."""
