"""The spoken turn that `bench` times and `lower` projects, and when the server lets its reply be heard."""

CLIP_SECONDS, VIDEO_SECONDS = 3, 20
FRAME = (392, 280)  # the size that a 4:3 camera's frames are scaled to
# The server starts a reply after 96 ms of silence, and by default confirms the turn after 500 ms.
# It detects speech in windows of 32 ms, so that is rounded up to whole windows.
START_SECONDS, CONFIRM_SECONDS = 0.096, 0.512
FINISHED_SECONDS = 0.256  # `semantic_vad` confirms a finished sentence after this much


def ready_seconds(first_audio: float) -> float:
    """Seconds from the end of the user's speech until the reply has sound.

    `first_audio` counts from the start of the reply.
    """
    return START_SECONDS + first_audio


def voice_to_voice_seconds(first_audio: float, confirm: float = CONFIRM_SECONDS) -> float:
    """Seconds from the end of the user's speech until the reply is sent, once the turn is confirmed."""
    return max(confirm, ready_seconds(first_audio))
