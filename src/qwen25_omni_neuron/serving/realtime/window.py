"""Works out how much of a history fits the context. Counting tokens is slow, so run it on a thread."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.prompt.builder import REPLY_TOKENS
from qwen25_omni_neuron.serving.http.errors import HttpError
from qwen25_omni_neuron.serving.realtime.items import CallItem, FrameItem, MessageItem, ResultItem, TurnItem
from qwen25_omni_neuron.serving.realtime.messages import Messages, as_messages
from qwen25_omni_neuron.serving.realtime.settings import MAX_ITEMS, Retention, SessionConfig
from qwen25_omni_neuron.serving.service import Service

# Results are shortened to keep their question, but only if that leaves them this share of the room.
LEAST_RESULT_SHARE = 0.25


@dataclass(frozen=True)
class Fit:
    """A history that leaves room for a reply."""

    dropped: list[MessageItem]
    messages: Messages
    tokens: int


class ContextWindow:
    """Decides which items of a history fit the context. A `start` is the index of the first kept turn.

    System items and a reply that is being made always stay. A camera's old frames go first, all at once,
    since each cut costs a prefill. All other items are the turns.
    """

    def __init__(
        self,
        service: Service,
        settings: SessionConfig,
        items: Sequence[MessageItem],
        calls: Mapping[str, CallItem],
    ) -> None:
        """`calls` has every call that a result may belong to, by its id."""
        self._service, self._settings, self._calls = service, settings, calls
        self._whole = [item for item in items if not isinstance(item, FrameItem) or item.is_shown]
        self._old_frames = _old_frames(self._whole) if settings.retention else []
        self._items = [item for item in self._whole if item not in self._old_frames]
        said = [item for item in self._items if not _is_camera_still(item)]
        self._turns = [item for item in said if item.role != "system" and item.status != "in_progress"]
        self._ends_in_a_turn = bool(self._turns) and self._turns[-1] is said[-1]
        context = service.info.max_model_len
        self._room = context - min(REPLY_TOKENS, context // 4)

    def fit(self) -> Fit:
        """Works out which of the oldest turns must go. Refuses a history whose newest item cannot stay."""
        retention = self._settings.retention
        limit = self._limit(retention) if retention else self._room
        if (
            self._old_frames
            and len(self._whole) <= MAX_ITEMS
            and (tokens := self._count(self._whole)) <= limit
        ):
            return Fit([], as_messages(self._whole, self._calls, self._settings), int(tokens))
        start, tokens = 0, self._tokens(0)
        if retention and (tokens > limit or len(self._items) > MAX_ITEMS):
            start = self._cut_back(limit, retention.retention_ratio)
            tokens = self._tokens(start)
        if retention and not self._fits(start, tokens) and any(map(_is_camera_still, self._items)):
            return self._fit_without_stills()
        self._check(start, tokens)
        messages = as_messages(self._kept(start), self._calls, self._settings)
        return Fit([*self._old_frames, *self._turns[:start]], messages, int(tokens))

    def _fit_without_stills(self) -> Fit:
        """Fits the history with no camera stills, for when even the newest leaves too little room."""
        stills = list(filter(_is_camera_still, self._whole))
        others = [item for item in self._whole if item not in stills]
        fit = ContextWindow(self._service, self._settings, others, self._calls).fit()
        return replace(fit, dropped=[*stills, *fit.dropped])

    def excess(self) -> float:
        """By how many tokens the newest turn is too long, once all older ones have gone."""
        return self._tokens(len(self._turns) - 1) - self._room

    def shortening(self, result: ResultItem) -> tuple[list[ResultItem], int]:
        """Returns the results that must be shortened for this one to fit, and the characters that each keeps.

        They take half of the room that is free, so that the next turn does not push them out.
        """
        unanswered = [each for each in self._unanswered() if each is not result]
        starts = [*self._exchange([*unanswered, result]), self._turns.index(result)]
        for start in starts if self._settings.retention else [0]:
            if self._tokens(start) <= self._room:
                return [], 0
            results = [each for each in (*unanswered, result) if each in self._turns[start:]]
            least = self._tokens(start, _shortened(results, 0))
            if self._room - least >= LEAST_RESULT_SHARE * self._room:
                break
        self._check(start, least)

        def is_too_long(most: int) -> bool:
            return self._tokens(start, _shortened(results, most)) > (self._room + least) / 2

        most = bisect_left(range(1, max(len(each.text) for each in results)), True, key=is_too_long)
        return [each for each in results if len(each.text) > most], most

    def _limit(self, retention: Retention) -> float:
        """The tokens past which the history is cut back."""
        if (most := retention.token_limits.post_instructions) is None:
            return self._room
        return min(self._room, self._tokens(len(self._turns)) + min(most, self._room))

    def _cut_back(self, limit: float, ratio: float) -> int:
        turns, everything = self._turns, len(self._turns)
        target = limit - (1 - ratio) * (limit - self._tokens(everything))
        # The newest exchange stays even beyond the target. A turn gives way only to a newer system item.
        starts = [*self._exchange(self._unanswered()), max(0, everything - 1)]
        starts += [everything] * (not self._ends_in_a_turn)
        last = next((each for each in starts if self._fits(each, self._tokens(each))), starts[-1])

        def is_enough(start: int) -> bool:
            return len(self._kept(start)) <= MAX_ITEMS // 2 and self._tokens(start) <= target

        start = bisect_left(range(last), True, key=is_enough)
        while start < last and turns[start].role != "user":  # replies and results go with their question
            start += 1
        return start

    def _unanswered(self) -> list[ResultItem]:
        """The results that the model has yet to answer, with a message or a call for a newer question."""
        results, is_new_question = list[ResultItem](), False
        for turn in self._turns:
            if isinstance(turn, ResultItem):
                results.append(turn)
            elif turn.role == "user":
                is_new_question = True
            elif is_new_question or not isinstance(turn, CallItem):
                results, is_new_question = [], False
        return results

    def _exchange(self, results: list[ResultItem]) -> list[int]:
        """Returns two starts that keep these results: their calls' question, and the first result."""
        if not results:
            return []
        ids, turns = {each.call_id for each in results}, self._turns
        first = min(map(turns.index, results))
        calls = (at for at in range(first) if isinstance(call := turns[at], CallItem) and call.call_id in ids)
        called = next(calls, first)
        return [max((at for at in range(called) if turns[at].role == "user"), default=called), first]

    def _kept(self, start: int) -> list[MessageItem]:
        dropped = set(self._turns[:start])
        kept = (item for item in self._items if item not in dropped)
        return [replace(item, frames=[]) if self._loses_its_frames(item) else item for item in kept]

    def _loses_its_frames(self, item: MessageItem) -> TypeGuard[TurnItem]:
        return isinstance(item, TurnItem) and bool(item.frames) and item.frames[0] in self._old_frames

    def _fits(self, start: int, tokens: float) -> bool:
        return tokens <= self._room and len(self._items) - start <= MAX_ITEMS

    def _check(self, start: int, tokens: float) -> None:
        if self._fits(start, tokens):
            return
        over = f"the {self._room:,} tokens that leave room for a reply"
        over = over if tokens > self._room else f"{MAX_ITEMS:,} items"
        message = (
            f"The instructions, the tools, the system items and the newest item need more than {over}. "
            "Shorten them, or compile with a larger max_model_len."
            if self._settings.retention
            else f"The items need more than {over}, and may not be truncated. Delete some, or give fewer."
        )
        raise HttpError(400, "context_length_exceeded", message)

    def _tokens(self, start: int, output_of: Callable[[ResultItem], str] = ResultItem.output) -> float:
        return self._count(self._kept(start), output_of)

    def _count(
        self, items: list[MessageItem], output_of: Callable[[ResultItem], str] = ResultItem.output
    ) -> float:
        settings, prompts = self._settings, self._service.omni.engine.model.prompts
        messages: Any = as_messages(items, self._calls, settings, output_of)
        options = self._service.options(exact_prompt=settings.exact_prompt)
        speaking = settings.speaks and not options.exact_prompt
        try:
            return prompts.count(messages, speaking=speaking, tools=settings.chat_tools).prompt_tokens
        except InputError as error:
            if error.code != "limit_exceeded":
                raise
            return math.inf


def _is_camera_still(item: MessageItem) -> bool:
    return isinstance(item, FrameItem) and item.is_from_camera


def _old_frames(items: list[MessageItem]) -> list[MessageItem]:
    """Returns the camera frames that may be dropped: all but the newest question's and the current still."""
    frames = {item: [item] if _is_camera_still(item) else getattr(item, "frames", []) for item in items}
    filmed = [item for item in items if frames[item]]
    questions = [item for item in items if item.role == "user" and not _is_camera_still(item)]
    current = [*questions[-1:], *filter(_is_camera_still, filmed[-1:])]
    return [frame for item in filmed if item not in current for frame in frames[item]]


def _shortened(results: list[ResultItem], most: int) -> Callable[[ResultItem], str]:
    return lambda result: result.output(most if result in results else None)
