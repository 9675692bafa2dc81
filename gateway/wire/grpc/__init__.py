"""Internal: the gRPC services' messages."""
