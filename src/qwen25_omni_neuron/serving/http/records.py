"""The record of one request: its outcome, token counts and timings, for its line in the log."""

import math
import time
import uuid
from contextvars import ContextVar
from dataclasses import dataclass, field

from qwen25_omni_neuron.engine.outputs import AudioChunk, Event, Reply, Scores

CLIENT_LEFT = 499  # nginx's status for it
SESSION_PARTS = {name: f"/v1/realtime:{name}" for name in ("response", "transcript")}  # and their routes


def new_request_id() -> str:
    """Makes an id for a request whose client gave none."""
    return f"req_{uuid.uuid4().hex}"


@dataclass(eq=False)
class Record:
    """One request, session or turn. It holds nothing that the client wrote, but for the id."""

    route: str = ""
    id: str = field(default_factory=new_request_id)
    response_id: str | None = None  # of a realtime turn
    status: int | None = None  # stays None if the client leaves
    error: str | None = None
    handed_on: bool = False  # forwarded to a replica, which reports it unless the replica dies
    began: float = field(default_factory=time.perf_counter)
    tokens: dict[str, int] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    _runs_out: float = math.inf  # when a player that began at the first audio has played all that was sent

    def fail(self, status: int, error: str) -> None:
        """Records the error that ended the request. Only the first call counts."""
        if self.error is None:
            self.status, self.error = status, error

    def mark(self, name: str) -> None:
        """Records the seconds since the request arrived, the first time that `name` happens."""
        self.seconds.setdefault(name, time.perf_counter() - self.began)

    def note(self, event: Event | Scores) -> None:
        """Records an engine event's timing or tokens. The tokens of a transcript's many replies add up."""
        if not isinstance(event, Reply | Scores):
            return self.mark("first_audio" if isinstance(event, AudioChunk) else "first_token")
        for kind, count in tokens_of(event).items():
            self.tokens[kind] = self.tokens.get(kind, 0) + count

    def play(self, sound_seconds: float, asked: float, now: float) -> float:
        """Records an audio chunk, and returns the playback gap before it, less any time before `asked`."""
        gap = max(0.0, now - max(self._runs_out, asked))
        self.seconds["dry"] = self.seconds.get("dry", 0.0) + gap
        self._runs_out = (now if self._runs_out == math.inf else max(self._runs_out, now)) + sound_seconds
        return gap


def tokens_of(reply: Reply | Scores) -> dict[str, int]:
    """Counts a reply's tokens by kind. The cached ones are among the prompt's."""
    return {
        "prompt": reply.usage.prompt_tokens,
        "cached": reply.usage.prompt_tokens_details.cached_tokens,
        "text": reply.usage.completion_tokens_details.text_tokens,
        "speech": reply.usage.completion_tokens_details.audio_tokens,
    }


def part_of_session(name: str, response_id: str | None = None) -> Record:
    """Makes the record of a realtime reply or transcript, under the id of the session that is running."""
    session = current.get() or Record()
    return Record(SESSION_PARTS[name], session.id, response_id)


# The running request's record, which child tasks inherit. It is None outside a server's request.
current: ContextVar[Record | None] = ContextVar("record", default=None)
