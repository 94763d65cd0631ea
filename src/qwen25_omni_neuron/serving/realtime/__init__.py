"""`/v1/realtime`: a live conversation, in OpenAI's Realtime protocol."""
