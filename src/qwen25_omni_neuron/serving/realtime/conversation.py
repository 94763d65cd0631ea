"""A session's history."""

from collections.abc import Sequence

from cachetools import FIFOCache

from qwen25_omni_neuron.serving.chat.ignored import warnings_field
from qwen25_omni_neuron.serving.http.errors import HttpError
from qwen25_omni_neuron.serving.http.websockets import new_id
from qwen25_omni_neuron.serving.realtime.items import CallItem, MessageItem, ResultItem, TurnItem
from qwen25_omni_neuron.serving.realtime.output_queue import OutputQueue
from qwen25_omni_neuron.serving.realtime.settings import MAX_ITEMS
from qwen25_omni_neuron.validation import brief


class Conversation:
    """The items in order. It tells the client of each change."""

    def __init__(self, output_queue: OutputQueue) -> None:
        self.id, self.items, self._output_queue = new_id("conv"), list[MessageItem](), output_queue
        # The latest items that were dropped to fit the context, by id. Only a call keeps its item.
        self._dropped: FIFOCache[str, CallItem | None] = FIFOCache(MAX_ITEMS)

    def find(self, item_id: str, action: str, param: str = "item_id") -> MessageItem:
        """Returns an item, or refuses the `action` with OpenAI's code for it."""
        for item in self.items:
            if item.id == item_id:
                return item
        message = f"There is no item {brief(item_id)}. It may have been dropped, as the oldest are."
        raise HttpError(400, f"item_{action}_invalid_item_id", message, param)

    def was_dropped(self, item_id: str) -> bool:
        """Whether an item was dropped to fit the context. The client may still name it, which is no error."""
        return item_id in self._dropped

    def calls(self, items: Sequence[MessageItem]) -> dict[str, CallItem]:
        """Returns the completed calls that a result in `items` may answer, in order and by call id."""
        known = (*self._dropped.values(), *self.items, *items)
        return {
            each.call_id: each for each in known if isinstance(each, CallItem) and each.status == "completed"
        }

    def check_call(self, result: ResultItem, before: Sequence[MessageItem], place: str = "item") -> None:
        """Refuses a result unless its call is among the items `before` it, or was dropped."""
        known = (*self._dropped.values(), *before)
        calls = [each for each in known if isinstance(each, CallItem) and each.call_id == result.call_id]
        if not calls:
            message = f"No function call before this item has the id {brief(result.call_id)}."
            raise HttpError(
                400, "invalid_tool_call_id", f"{message} Create that call first.", f"{place}.call_id"
            )
        if calls[-1].status == "incomplete":
            result.warnings.append("The model sees neither this result nor its call, which was cut short.")

    def id_before(self, index: int) -> str | None:
        """The id of the item before this place."""
        return self.items[index - 1].id if index else None

    def insert(self, item: MessageItem, index: int | None = None) -> None:
        """Adds an item, by default at the end."""
        self.items.insert(len(self.items) if index is None else index, item)
        self._dropped.pop(item.id, None)
        self._announce("added", item)
        if item.status == "completed":
            self.finish(item)

    def finish(self, item: MessageItem) -> None:
        """Tells the client that an item is complete."""
        self._announce("done", item)

    def delete(self, item_id: str) -> None:
        """Forgets an item for good. A turn's frames go with it."""
        for turn in [each for each in self.items if isinstance(each, TurnItem) and each.frames]:
            if turn.id == item_id:
                self.drop(turn.frames)
            turn.frames = [frame for frame in turn.frames if frame.id != item_id]
        self.items = [item for item in self.items if item.id != item_id]
        self._dropped.pop(item_id, None)
        self._output_queue.add("conversation.item.deleted", item_id=item_id)

    def drop(self, items: Sequence[MessageItem]) -> None:
        """Forgets items to make room. A call among them can still get its result."""
        for item in items:
            self.delete(item.id)
            self._dropped[item.id] = item if isinstance(item, CallItem) else None

    def _announce(self, change: str, item: MessageItem) -> None:
        previous = self.id_before(self.items.index(item))
        self._output_queue.add(
            f"conversation.item.{change}",
            previous_item_id=previous,
            item=item.as_json(),
            **warnings_field(item.warnings),
        )
