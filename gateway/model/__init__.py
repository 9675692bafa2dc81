"""Internal: what a model's author touches."""
