"""Internal: metrics, the access log and traces."""
