"""`/v1/audio/transcriptions`."""
