"""The items that a client sends, for the conversation or as one response's input."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PlainValidator

from qwen25_omni_neuron.serving.chat.ignored import ignored_fields
from qwen25_omni_neuron.serving.http.websockets import MAX_MESSAGE_BYTES
from qwen25_omni_neuron.serving.realtime.fields import Fields, Name, Text
from qwen25_omni_neuron.validation import check_choice

MAX_PARTS = 16


class NewPart(Fields):
    """A part of an item that the client creates."""

    type: Literal["text", "input_text", "input_audio", "input_image", "output_text", "output_audio"]
    text: Text = ""
    transcript: Text | None = None
    audio: str | None = None
    image_url: str | None = None
    detail: Literal["auto", "low", "high"] = "auto"

    def ignored(self, place: str) -> list[str]:
        """The paths of the fields that this type of part does not use. The model never hears a past reply."""
        words = "transcript" if self.transcript else "text"
        used = {
            "input_image": ["image_url", "detail"],
            "input_audio": ["audio", "transcript" if self.audio else words],
        }
        return ignored_fields(dict(self), place, ["type", *used.get(self.type, [words])])


class NewItem(Fields):
    """An item that the client creates."""

    IGNORED: ClassVar = {"type", "object", "status"}

    id: Name | None = None


class NewMessage(NewItem):
    """An item of the type `message`."""

    role: Literal["system", "user", "assistant"]
    content: list[NewPart] = Field(max_length=MAX_PARTS)


class NewCall(NewItem):
    """An item of the type `function_call`, as when a client restores a history."""

    call_id: Name | None = None
    name: Name
    arguments: Text


class NewResult(NewItem):
    """An item of the type `function_call_output`."""

    call_id: Name
    output: str = Field(max_length=MAX_MESSAGE_BYTES)  # one that is too long for the model is shortened


class ItemReference(NewItem):
    """An item of the type `item_reference`, which stands for one of the conversation's."""

    id: Name


def _by_type(**models: type[NewItem]) -> PlainValidator:
    """Chooses the model by the item's `type`. A tagged union would put its tag into an error's path."""

    def validate(raw: Any) -> NewItem:
        kind = (raw.get("type") if isinstance(raw, dict) else None) or "message"
        check_choice("type", kind, list(models))
        return models[kind].model_validate(raw)

    return PlainValidator(validate)


_MODELS = {"message": NewMessage, "function_call": NewCall, "function_call_output": NewResult}
CreatedItem = Annotated[NewMessage | NewCall | NewResult, _by_type(**_MODELS)]
InputItem = Annotated[
    NewMessage | NewCall | NewResult | ItemReference, _by_type(**_MODELS, item_reference=ItemReference)
]
