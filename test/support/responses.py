"""Checks of `/v1/responses` against the `openai` package's types, which its client does not enforce."""

import json

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

_EVENT = TypeAdapter(ResponseStreamEvent)


def checked_response(body):
    return Response.model_validate(body, strict=True)


def checked_events(text):
    """The events of a stream, which must each have their type as their name, and be numbered from 0."""
    events = []
    for number, block in enumerate(text.strip().split("\n\n")):
        fields = dict(line.split(": ", 1) for line in block.split("\n"))
        event = _EVENT.validate_python(json.loads(fields["data"]), strict=True)
        assert (event.type, event.sequence_number) == (fields["event"], number)
        events.append(event)
    return events
