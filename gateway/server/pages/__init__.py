"""Internal: the live view and the API's own docs."""
