"""Earlier spoken turns, which a follow-up may name by `audio.id` alone."""

from cachetools import TTLCache

LIFETIME_SECONDS = 3600
MAX_TURNS = 10_000


class SpokenTurns:
    """Transcripts by audio id. The methods are coroutines, so that replicas can share one remotely."""

    def __init__(self) -> None:
        self._transcripts: TTLCache[str, str] = TTLCache(MAX_TURNS, LIFETIME_SECONDS)

    async def put(self, audio_id: str, transcript: str) -> None:
        """Remembers a finished turn."""
        self._transcripts[audio_id] = transcript

    async def get(self, audio_id: str) -> str | None:
        """Returns a turn's transcript, or None if the id is unknown or has expired."""
        return self._transcripts.get(audio_id)
