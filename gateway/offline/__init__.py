"""Internal: `carpool run` and `carpool check`, which use a model with no server."""
