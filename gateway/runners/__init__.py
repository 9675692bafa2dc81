"""Internal: the places where a model runs, each a worker to the batcher."""
