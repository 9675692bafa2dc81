"""Internal: batching for a server or a program that already exists."""
