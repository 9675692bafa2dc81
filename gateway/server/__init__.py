"""Internal: the HTTP server, its two lanes and its operations routes."""
