"""Internal: wire protocols. Each parses a body and renders a result; none knows a queue or a socket."""
