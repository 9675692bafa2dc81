"""Internal: the express lane, which answers inference over HTTP/1.1 by callback."""
