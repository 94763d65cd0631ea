"""Sends a follow-up to the replica that has its conversation in its cache, and all else by load."""

import asyncio
import hashlib
import json
import random
from contextlib import suppress
from typing import Any

from cachetools import LRUCache
from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from qwen25_omni_neuron.engine.options import SCOPE_OPTIONS
from qwen25_omni_neuron.inputs.limits import MAX_MESSAGES
from qwen25_omni_neuron.serving.http.errors import HttpError
from qwen25_omni_neuron.serving.http.json_parsing import parse_json

CONVERSATION_ROUTES = ("/chat/completions", "/responses", "/invocations")
REMEMBERED = 100_000
LOOK_BACK = 256  # messages. A turn adds a reply, and perhaps a result for each of many calls.
FOLLOWERS = 3  # follow-ups sent to one turn's replica: enough for retries, too few to crowd it


async def conversation_digests(path: str, body: bytes) -> list[str]:
    """Returns a hash of the conversation up to each of its last messages, or [] for other routes."""
    if path.endswith(CONVERSATION_ROUTES):
        with suppress(ValueError, RecursionError, HttpError):  # the replica says what is wrong
            return await asyncio.to_thread(_digests, await parse_json(body))
    return []


def _digests(request: Any) -> list[str]:
    messages = request.get("messages") or request.get("input") if isinstance(request, dict) else None
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if not isinstance(messages, list) or len(messages) > MAX_MESSAGES:
        return []
    so_far, digests = hashlib.sha256(json.dumps([request.get(name) for name in SCOPE_OPTIONS]).encode()), []
    for message in messages:
        so_far.update(json.dumps(message, sort_keys=True).encode())
        digests.append(so_far.hexdigest()[:32])
    return digests[-LOOK_BACK:]


class Holders:
    """Which replica answered each recent conversation."""

    def __init__(self) -> None:
        self._replicas = LRUCache[str, list[str]](REMEMBERED)  # the replica's id, once per follow-up left

    def note(self, digest: str, replica: str) -> None:
        """Remembers who answers the conversation with this digest."""
        self._replicas[digest] = [replica] * FOLLOWERS

    def find(self, earlier: list[str]) -> str | None:
        """Returns the replica that answered the longest of these prefixes, and uses up one follow-up."""
        left = next(filter(None, map(self._replicas.get, reversed(earlier))), None)
        return left.pop() if left else None


class HolderFirst(RequestRouter):
    """Takes the replica that a request's `session_id` names, or else the less loaded of two."""

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        name = None
        if pending_request:
            name = pending_request.metadata.session_id
            pending_request.routing_context.should_backoff = True  # or else Ray retries without a pause
        holder = [each for each in candidate_replicas if each.replica_id.unique_id == name]
        any_two = random.sample(candidate_replicas, min(2, len(candidate_replicas)))
        return [holder, any_two] if holder else [any_two]
