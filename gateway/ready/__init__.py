"""Internal: ready-made models for model files and Hugging Face repositories."""
