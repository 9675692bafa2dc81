"""Internal: declaring, loading, calling and serving a model."""
