"""Internal: `POST /{name}`."""
