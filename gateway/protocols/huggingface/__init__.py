"""Internal: the Hugging Face Inference API. Its clients never name the task, so the `task` option does."""
