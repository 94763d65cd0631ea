"""The events that a client sends."""

from typing import ClassVar, Literal

from pydantic import Field

from qwen25_omni_neuron.serving.realtime.fields import Fields, Name
from qwen25_omni_neuron.serving.realtime.new_items import CreatedItem, NewMessage
from qwen25_omni_neuron.serving.realtime.settings import ResponseSettings, SessionConfig


class ClientEvent(Fields):
    """An event with no fields of its own."""

    IGNORED: ClassVar = {"type", "event_id"}

    @property
    def changes_the_reply(self) -> bool:
        """Whether this event invalidates a reply that was started speculatively in a pause."""
        return True


class _Harmless(ClientEvent):
    @property
    def changes_the_reply(self) -> bool:
        return False


class UpdateSession(ClientEvent):
    """`session.update`."""

    session: SessionConfig


class AppendAudio(_Harmless):
    """`input_audio_buffer.append`."""

    audio: str


class CreateItem(ClientEvent):
    """`conversation.item.create`."""

    item: CreatedItem
    previous_item_id: Name | None = None

    @property
    def may_be_a_frame(self) -> bool:
        """Whether it adds one picture and nothing else to the end, as a camera does."""
        item = self.item
        is_alone = isinstance(item, NewMessage) and [each.type for each in item.content] == ["input_image"]
        return is_alone and self.previous_item_id is None

    @property
    def changes_the_reply(self) -> bool:
        return not self.may_be_a_frame  # for a frame, the handler decides after decoding it


class RetrieveItem(_Harmless):
    """`conversation.item.retrieve`."""

    item_id: Name


class DeleteItem(ClientEvent):
    """`conversation.item.delete`."""

    item_id: Name


class TruncateItem(ClientEvent):
    """`conversation.item.truncate`."""

    item_id: Name
    content_index: Literal[0] = 0
    audio_end_ms: int = Field(ge=0, le=10**9)


class CreateResponse(ClientEvent):
    """`response.create`."""

    response: ResponseSettings = ResponseSettings()

    @property
    def changes_the_reply(self) -> bool:
        return not self.response.is_out_of_band


class CancelResponse(_Harmless):
    """`response.cancel`."""

    response_id: Name | None = None
