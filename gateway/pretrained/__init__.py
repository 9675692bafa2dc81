"""Internal: models that need no code: saved files, and Hugging Face repositories."""
