"""Earlier spoken turns, which a follow-up may name by `audio.id` alone."""

import time
from collections import OrderedDict

LIFETIME_SECONDS = 3600
MAX_TURNS = 10_000


class SpokenTurns:
    """Its methods are coroutines, so that replicas can share one in another process."""

    def __init__(self) -> None:
        self._turns: OrderedDict[str, tuple[int, str]] = OrderedDict()

    async def put(self, audio_id: str, transcript: str, expires_at: int) -> None:
        self._turns[audio_id] = (expires_at, transcript)
        while self._turns and (
            len(self._turns) > MAX_TURNS or next(iter(self._turns.values()))[0] < time.time()
        ):
            self._turns.popitem(last=False)

    async def get(self, audio_id: str) -> str | None:
        expires_at, transcript = self._turns.get(audio_id, (0, None))
        return transcript if expires_at >= time.time() else None
