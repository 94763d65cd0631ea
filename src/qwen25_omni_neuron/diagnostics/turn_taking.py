"""The spoken turn that `bench` times and `lower` projects, and when the server lets its reply be heard."""

CLIP_SECONDS = 3
# The server starts a reply after 100 ms of silence, and by default confirms the turn after 500 ms.
# It detects speech in windows of 32 ms, so each is rounded up to whole windows.
START_SECONDS, CONFIRM_SECONDS = 0.128, 0.512


def ready_seconds(first_audio: float) -> float:
    """From the end of the user's speech until the reply has sound. `first_audio` counts from its start."""
    return START_SECONDS + first_audio


def voice_to_voice_seconds(first_audio: float) -> float:
    """From the end of the user's speech until that sound is sent, which waits for the turn's confirmation."""
    return max(CONFIRM_SECONDS, ready_seconds(first_audio))
