"""Images, audio and raw bytes."""
