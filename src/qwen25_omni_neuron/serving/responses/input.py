"""Turns a request's input items into chat messages."""

import mimetypes
from typing import Any

from qwen25_omni_neuron.inputs.limits import MAX_MESSAGES
from qwen25_omni_neuron.serving.chat.ignored import ignored_fields
from qwen25_omni_neuron.serving.http.errors import HttpError
from qwen25_omni_neuron.validation import brief

Json = dict[str, Any]
_ITEM_TYPES = "message, function_call or function_call_output"
_LABELS = ("type", "id", "status")  # a response gives them to its items, and they come back with the history
_USED = {
    "message": (*_LABELS, "role", "content"),
    "function_call": (*_LABELS, "call_id", "name", "arguments"),
    "function_call_output": (*_LABELS, "call_id", "name", "output"),  # the name repeats its call's
}


class InputMessages:
    """The chat messages for `instructions` and `input`. Their content is checked later, as chat's is."""

    def __init__(self, instructions: str | None, items: str | list[Json]) -> None:
        self.messages: list[Json] = []
        self.places: dict[str, str] = {}  # from a place in the messages to the same place in the request
        self.ignored: list[str] = []  # the paths of the fields that have no effect
        if instructions:
            self._add({"role": "system", "content": instructions}, "instructions")
        if isinstance(items, str):
            self._add({"role": "user", "content": items}, "input")
            return
        if len(items) > MAX_MESSAGES:
            problem = f"input has {len(items):,} items, and the limit is {MAX_MESSAGES:,}. Split it."
            raise HttpError(400, "limit_exceeded", problem, "input")
        for index, item in enumerate(items):
            self._add_item(item, f"input[{index}]")
        if not self.messages:
            raise HttpError(400, "invalid_option", "input has no message. Add one.", "input")

    def _add_item(self, item: Json, place: str) -> None:
        match kind := item.get("type") or "message":
            case "message":
                content = self._content(item.get("content"), f"{place}.content")
                self._add({"role": item.get("role"), "content": content}, place)
            case "function_call":
                self._add_call(item, place)
            case "function_call_output":
                content = self._content(_required(item, "output", place, (str, list)), f"{place}.output")
                call_id = _required(item, "call_id", place)
                self._add({"role": "tool", "tool_call_id": call_id, "content": content}, place, "output")
            case "reasoning":  # another model's thoughts, which only that model can read
                self.ignored.append(place)
                return
            case "item_reference":
                raise _lacking(place, "is an item_reference, but nothing is stored", "Send the item itself")
            case other:
                raise _lacking(place, f"has the type {brief(other)}", f"Use {_ITEM_TYPES}")
        self.ignored += ignored_fields(item, place, _USED[kind])

    def _add(self, message: Json, place: str, content_field: str = "content") -> None:
        ours = f"messages[{len(self.messages)}]"
        self.places |= {ours: place, f"{ours}.content": f"{place}.{content_field}"}
        self.messages.append(message)

    def _add_call(self, item: Json, place: str) -> None:
        """The model wrote its text and its calls in one turn, so a call joins the turn before it."""
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self._add({"role": "assistant", "content": ""}, place)
        calls = self.messages[-1].setdefault("tool_calls", [])
        self.places[f"messages[{len(self.messages) - 1}].tool_calls[{len(calls)}]"] = place
        function = {key: _required(item, key, place) for key in ("name", "arguments")}
        calls.append({"id": _required(item, "call_id", place), "type": "function", "function": function})

    def _content(self, content: Any, place: str) -> Any:
        if not isinstance(content, list):
            return content
        return [self._part(part, f"{place}[{index}]") for index, part in enumerate(content)]

    def _part(self, part: Any, place: str) -> Any:
        """Converts a content part. `input_text`, `input_image` and `input_audio` pass through unchanged."""
        match part:
            case {"file_id": str()}:
                raise _lacking(place, "has a file_id, but nothing is stored", "Send the file as a data: URL")
            case {"type": "output_text", "text": text} | {"type": "refusal", "refusal": text}:
                self.ignored += ignored_fields(part, place, ("type", "text", "refusal"))
                return {"type": "text", "text": text}
            case {"type": "input_file"}:
                return self._file(part, place)
        return part

    def _file(self, part: Json, place: str) -> Json:
        source = _required(part, key := "file_url" if part.get("file_url") else "file_data", place)
        kind = _modality(source, str(part.get("filename")), place)
        options = {"detail": part.get("detail")} if kind == "image" else {}
        self.ignored += ignored_fields(part, place, ("type", "filename", key, *options))
        return {"type": kind, kind: {"data": source}, **options}


def _modality(source: str, filename: str, place: str) -> str:
    media_types = [source[:100].removeprefix("data:")]
    for name in (filename, source.partition("?")[0]):
        media_types.append(mimetypes.types_map.get(f".{name[-10:].rpartition('.')[2].lower()}", ""))
    for kind, _, _ in (media_type.partition("/") for media_type in media_types):
        if kind in ("image", "audio", "video"):
            return kind
    cure = "Send a document as text, and media as a URL with its type, such as data:audio/wav;base64,..."
    raise _lacking(place, "is an input_file that is not an image, a sound or a video", cure)


def _required(fields: Json, key: str, place: str, kinds: tuple[type, ...] = (str,)) -> Any:
    if not isinstance(fields.get(key), kinds):
        raise HttpError(400, "invalid_message", f"{place} needs a string as {key!r}.", f"{place}.{key}")
    return fields[key]


def _lacking(place: str, problem: str, cure: str) -> HttpError:
    return HttpError(400, "unsupported_option", f"{place} {problem}. {cure}.", place)
