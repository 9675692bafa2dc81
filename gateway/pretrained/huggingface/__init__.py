"""Internal: a model class for each Hugging Face task."""
