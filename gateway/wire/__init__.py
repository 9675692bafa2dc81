"""Internal: each protocol's routes, envelopes and tensor bytes, in both directions. No model, and no I/O."""
