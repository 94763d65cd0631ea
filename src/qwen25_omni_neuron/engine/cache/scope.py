"""Which requests may share what is cached. A hit shows in `cached_tokens`, and so would confirm a guess."""

import hashlib
import json
from dataclasses import dataclass


@dataclass(frozen=True)
class Scope:
    """Requests with the same `salt` share cached system prompts. To share more, `owner` must match too."""

    salt: bytes
    owner: bytes
    is_one_conversation: bool = False  # a live session, which may take over any of its own blocks

    @classmethod
    def of(cls, salt: str | None, *names: str | None, is_one_conversation: bool = False) -> "Scope":
        """The scope of all the requests that give this salt and these names."""
        return cls(_digest([salt]), _digest([salt, is_one_conversation, *names]), is_one_conversation)


def _digest(values: list[object]) -> bytes:
    return hashlib.sha256(json.dumps(values).encode()).digest()
