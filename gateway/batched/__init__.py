"""Internal: `@carpool.batched`."""
