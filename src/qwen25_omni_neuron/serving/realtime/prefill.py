"""Prefills a turn while it is being spoken, so that its reply has little left to do."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from qwen25_omni_neuron.errors import OmniError
from qwen25_omni_neuron.serving.realtime.state import SessionState
from qwen25_omni_neuron.serving.realtime.window import Fit

CHUNK_MS = 2000  # the audio encoder's
SETTLING_MS = 200  # a chunk's last resampled samples can change until this much sound follows


class Prefiller:
    """Runs one prefill at a time.

    Each prefill covers the whole turn so far, and the prefix cache skips what is unchanged.

    A sound that is louder at some pitch than any before it changes the log-mel features of all the earlier
    sound, which is then computed again. If that happens in the last 2 s, the reply waits for it.
    """

    def __init__(self, state: SessionState, fit_so_far: Callable[[], Awaitable[Fit]]) -> None:
        self._state, self._fit_so_far = state, fit_so_far
        self._task: asyncio.Task[None] | None = None
        self._done: object = None  # what the last prefill had

    def follow(self, start_ms: int, end_ms: int, pairs: list[str]) -> None:
        """Starts a prefill if the turn has a new chunk of sound, or a new pair of frames."""
        chunks = max(0, end_ms - start_ms - SETTLING_MS) // CHUNK_MS
        is_free = not self._task or self._task.done()
        if (chunks or pairs) and is_free and (progress := (start_ms, chunks, pairs)) != self._done:
            self._done, self._task = progress, asyncio.create_task(self._run())

    def stop(self) -> list[asyncio.Task[None]]:
        """Cancels the prefill, and returns its task if there is one. What it has computed stays cached."""
        task, self._task = self._task, None
        return [task] if task and task.cancel() else []

    async def _run(self) -> None:
        state = self._state
        with suppress(OmniError):  # the reply will hit the same error, and report it
            fit = await self._fit_so_far()
            await state.service.prefill(
                fit.messages, state.settings.options(state.service), state.conversation.id
            )
