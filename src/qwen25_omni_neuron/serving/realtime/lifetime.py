"""When the server ends a session: it is idle, it is too long, or the server is stopping."""

import asyncio
import math
import time
from contextlib import suppress
from typing import NoReturn

from qwen25_omni_neuron.serving.http.errors import HttpError
from qwen25_omni_neuron.serving.http.records import current
from qwen25_omni_neuron.serving.realtime.session import Session
from qwen25_omni_neuron.serving.service import Service

TICK_SECONDS = 0.2
# For this long before its deadline, or for a third of the time if that is less, a call ends at any pause.
CLOSING_SECONDS = 30
LAST_WORDS_SECONDS = 5  # before the deadline (at most a sixth of the time), listening stops, to transcribe
PAUSE_SECONDS = 0.5  # since the last speech or event, for it to count as a pause
AWAY_SECONDS = 5  # a client that sends nothing for this long, not even silence, is not in a call


class Lifetime:
    """Ends one session when it is idle, has lasted too long, or the server is stopping."""

    def __init__(self, service: Service, session: Session) -> None:
        self._service, self._session = service, session
        self._began = time.monotonic()
        self.heard_at = self._began  # when the client's last message came
        self._busy_at = self._spoke_at = self._began  # when the server last worked, and the user last spoke
        self._stopping_since = math.inf

    async def watch(self) -> NoReturn:
        """Raises the error that ends the session. It waits for a pause between turns until the deadline."""
        config, session = self._service.config, self._session
        while True:
            await asyncio.sleep(TICK_SECONDS)
            now = time.monotonic()
            if self._service.lifecycle.state == "stopping":
                self._stopping_since = min(self._stopping_since, now)
            # A reply that asks a silent user whether they are there must not keep the session for ever.
            if session.is_busy and not session.state.is_user_silent:
                self._busy_at = now

            if (draining := now - self._stopping_since) >= 0:
                is_away = now - max(self.heard_at, self._busy_at) > AWAY_SECONDS
                if await self._ends_between_turns(draining, config.drain_seconds, is_away):
                    if record := current.get():
                        record.fail(101, "server_stopping")  # a clean close must raise no alert
                    self._service.lifecycle.check_ready()
                if draining > config.drain_seconds:
                    self._service.lifecycle.check_ready()

            age, longest = now - self._began, config.max_session_seconds
            if age > longest or await self._ends_between_turns(age, longest):
                message = f"A call can last {longest:g} s on this server. Connect again."
                raise HttpError(408, "session_expired", message)

            if self._quiet_seconds() > config.idle_seconds and await self._is_silent():
                message = f"Nobody has spoken or written for {config.idle_seconds:g} s. Connect again."
                raise HttpError(408, "session_idle", message)

    def _quiet_seconds(self) -> float:
        return time.monotonic() - max(self._session.state.active_at, self._busy_at, self._spoke_at)

    async def _ends_between_turns(self, passed: float, allowed: float, is_away: bool = False) -> bool:
        """Whether to end now, `passed` seconds into the time that is `allowed`."""
        turns, replies = self._session.turns, self._session.replies
        if not (is_away or _is_closing(passed, allowed)):
            return False
        if turns.is_listening and _is_last_moment(passed, allowed):
            with suppress(TimeoutError):  # an event that is being handled can take longer
                await asyncio.wait_for(turns.stop_listening(), max(0, allowed - passed))
        may_ask = turns.is_listening and replies.awaits_request and self._quiet_seconds() < AWAY_SECONDS
        return not (may_ask or replies.awaits_result) and await self._is_silent()

    async def _is_silent(self) -> bool:
        """Whether neither side is speaking, or about to."""
        session = self._session

        def is_at_rest() -> bool:
            last = max(session.state.active_at, self._spoke_at)
            return not session.is_busy and time.monotonic() - last > PAUSE_SECONDS

        if not is_at_rest():
            return False
        if time.monotonic() - self.heard_at < AWAY_SECONDS and await session.turns.hears_speech():
            self._spoke_at = time.monotonic()
        return is_at_rest()


def _is_closing(passed: float, allowed: float) -> bool:
    return passed > allowed - min(CLOSING_SECONDS, allowed / 3)


def _is_last_moment(passed: float, allowed: float) -> bool:
    return passed > allowed - min(LAST_WORDS_SECONDS, allowed / 6)
