"""A session's history, and how much of it fits the context."""

import asyncio
import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.prompt.builder import REPLY_TOKENS
from qwen25_omni_neuron.serving.chat.ignored import warnings_field
from qwen25_omni_neuron.serving.http.errors import HttpError
from qwen25_omni_neuron.serving.http.websockets import new_id
from qwen25_omni_neuron.serving.realtime.events import Outbox
from qwen25_omni_neuron.serving.realtime.items import CallItem, Item, Part, ResultItem
from qwen25_omni_neuron.serving.realtime.settings import Settings
from qwen25_omni_neuron.serving.service import Service
from qwen25_omni_neuron.validation import brief

# Dropping any turn makes the whole cache useless, so a full history is cut to this share of its room at once.
KEPT_SHARE = 0.5
MAX_ITEMS = 1000


@dataclass(frozen=True)
class Fit:
    """A conversation that leaves room for a reply."""

    dropped: list[Item]
    messages: list[dict[str, Any]]
    tokens: int


class Conversation:
    """The items in order. It tells the client of each change."""

    def __init__(self, service: Service, outbox: Outbox) -> None:
        self.id, self.items = new_id("conv"), list[Item]()
        self._service, self._outbox = service, outbox

    def find(self, item_id: str, action: str, param: str = "item_id") -> Item:
        """Returns an item, or refuses the `action` with OpenAI's code for it."""
        for item in self.items:
            if item.id == item_id:
                return item
        message = f"There is no item {brief(item_id)}. It may have been dropped, as the oldest are."
        raise HttpError(400, f"item_{action}_invalid_item_id", message, param)

    def check_call(self, call_id: str, end: int) -> None:
        """Refuses a result unless its call is among the items before the place `end`."""
        if not any(isinstance(item, CallItem) and item.call_id == call_id for item in self.items[:end]):
            message = (
                f"No function call before this item has the id {brief(call_id)}. Create that call first."
            )
            raise HttpError(400, "invalid_tool_call_id", message, "item.call_id")

    def id_before(self, index: int) -> str | None:
        """The id of the item before this place."""
        return self.items[index - 1].id if index else None

    def insert(self, item: Item, index: int | None = None) -> None:
        """Adds an item, by default at the end."""
        self.items.insert(len(self.items) if index is None else index, item)
        self._announce("added", item)
        if item.status == "completed":
            self.finish(item)

    def finish(self, item: Item) -> None:
        """Tells the client that an item is whole."""
        self._announce("done", item)

    def remove(self, items: Sequence[Item]) -> None:
        """Forgets these items."""
        for item in items:
            self.items.remove(item)
            self._outbox.add("conversation.item.deleted", item_id=item.id)

    async def fit(self, items: Sequence[Item], settings: Settings) -> Fit:
        """Works out which of the oldest `items` must go. It changes nothing, so it can look ahead."""
        return await asyncio.to_thread(self._fit, list(items), settings)

    def _announce(self, change: str, item: Item) -> None:
        previous = self.id_before(self.items.index(item))
        self._outbox.add(
            f"conversation.item.{change}",
            previous_item_id=previous,
            item=item.as_json(),
            **warnings_field(item.warnings),
        )

    def _fit(self, items: list[Item], settings: Settings) -> Fit:
        context = self._service.info.max_model_len
        room = context - min(REPLY_TOKENS, context // 4)
        # A system item that opens the conversation is an instruction for all of it, so it stays.
        opening = [item for item in items[:1] if item.role == "system"]
        turns, start, tokens = items[len(opening) :], 0, self._tokens(items, settings)
        if tokens > room or len(turns) > MAX_ITEMS:
            target = room - (1 - KEPT_SHARE) * (room - self._tokens(opening, settings))

            def is_enough(first: int) -> bool:
                few = len(turns) - first <= KEPT_SHARE * MAX_ITEMS
                return few and self._tokens(opening + turns[first:], settings) <= target

            last, question = _newest_exchange(turns)
            if (
                len(turns) - question <= MAX_ITEMS
                and self._tokens(opening + turns[question:], settings) <= room
            ):
                last = question
            start = bisect_left(range(last), True, key=is_enough)
            while start < last and turns[start].role in ("assistant", "tool"):  # they go with their question
                start += 1
            tokens = self._tokens(opening + turns[start:], settings)
        if tokens > room:
            message = (
                f"The instructions, the tools and the newest item need more than the {room:,} tokens that "
                "leave room for a reply. Shorten them, or compile with a larger max_model_len."
            )
            raise HttpError(400, "context_length_exceeded", message)
        return Fit(turns[:start], _messages(opening + turns[start:], settings), int(tokens))

    def _tokens(self, items: list[Item], settings: Settings) -> float:
        prompts: Any = self._service.omni.engine.model.prompts
        messages = _messages(items, settings)
        options = self._service.options(exact_prompt=settings.exact_prompt)
        speaking = settings.speaks and not options.exact_prompt
        try:
            return prompts.count(messages, speaking=speaking, tools=settings.chat_tools).prompt_tokens
        except InputError as error:
            if error.code != "limit_exceeded":
                raise
            return math.inf


def _newest_exchange(turns: list[Item]) -> tuple[int, int]:
    """Returns the place of the first turn that must stay, and of the first that should if there is room.

    Both are the newest turn's, unless results end the history. Then they are those of their calls
    and of their question.
    """
    newest = max(0, len(turns) - 1)
    results = takewhile(lambda item: item.role == "tool", reversed(turns))
    answered = {item.call_id for item in results if isinstance(item, ResultItem)}
    for first, item in enumerate(turns):
        if isinstance(item, CallItem) and item.call_id in answered:
            return first, max((place for place in range(first) if turns[place].role == "user"), default=first)
    return newest, newest


def _messages(items: list[Item], settings: Settings) -> list[dict[str, Any]]:
    """What the model sees. It never sees a call that was cut short, or a result without its call."""
    messages: list[dict[str, Any]] = []
    called = set()
    instructions = Item("system", [Part("input_text", settings.instructions)])
    for item in [*items, instructions] if settings.instructs_last else [instructions, *items]:
        if isinstance(item, CallItem) and item.status == "completed":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": None})
            messages[-1].setdefault("tool_calls", []).append(item.for_model())
            called.add(item.call_id)
        elif isinstance(item, ResultItem) and item.call_id in called:
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
        elif content := [part.for_model() for part in item.parts if part.media or part.text]:
            messages.append({"role": item.role, "content": content})
    return messages or [{"role": "user", "content": ""}]
