"""Internal: OpenAI's API."""
