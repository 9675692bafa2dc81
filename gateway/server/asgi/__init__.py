"""Internal: the ASGI app."""
