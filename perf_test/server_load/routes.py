"""Requests to each HTTP route. Each has its own prompt and seed, so a crossed reply is noticed."""

import base64
import io
import json
import random
import wave
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import httpx
import numpy as np
from answers import REQUEST_ID, Answer, FaultError, check_id, of_reply, of_stream
from PIL import Image

from qwen25_omni_neuron import Omni

Json = dict[str, Any]
LONG = 200  # tokens, of a reply that is abandoned
NOT_JSON = [b'{"messages": [', b"\xff\xfe", b"[]"]
BAD_CHAT = [
    {"messages": []},
    {"messages": [{"role": "user", "content": 7}]},
    {"messages": [{"role": "user", "content": [{"type": "image", "image": "data:;base64,AA=="}]}]},
    {"n": 2},
    {"audio": {"voice": "Nobody", "format": "pcm16"}},
    {"tools": [{"type": "function"}]},
]


@dataclass
class Post:
    route: str
    body: Json
    from_engine: Callable[[Omni], Answer]
    read: Callable[[httpx.Response], Answer]
    mistakes: list[Json]  # each makes the body one that must be refused
    lengthened: Json = field(default_factory=dict)
    file: bytes | None = None  # makes it a form

    async def ask(self, client: httpx.AsyncClient, name: str) -> Answer:
        response = await client.send(self._request(client, name))
        _check(response, name, 200)
        return self.read(response)

    async def abandon(self, client: httpx.AsyncClient, name: str) -> None:
        """Leaves a long reply after its first bytes."""
        response = await client.send(self._request(client, name, **self.lengthened), stream=True)
        try:
            _check(response, name, 200)
            await anext(response.aiter_raw())
        finally:
            await response.aclose()

    async def spoil(self, client: httpx.AsyncClient, name: str, chance: random.Random) -> None:
        if chance.random() < 1 / 3:
            data = chance.choice(NOT_JSON)
            request = client.build_request("POST", self.route, content=data, headers={REQUEST_ID: name})
        elif self.file and chance.random() < 1 / 2:
            request = replace(self, file=chance.randbytes(500))._request(client, name)
        else:
            request = self._request(client, name, **chance.choice(self.mistakes))
        _check(await client.send(request), name, 400)

    def _request(self, client: httpx.AsyncClient, name: str, **changes: Any) -> httpx.Request:
        body = self.body | changes
        content = {"data": body, "files": {"file": self.file}} if self.file else {"json": body}
        return client.build_request("POST", self.route, headers={REQUEST_ID: name}, **content)


def _check(response: httpx.Response, name: str, status: int) -> None:
    if response.status_code != status:
        raise FaultError(f"status {response.status_code}, not {status}")
    check_id(response.headers, name)


def _events(response: httpx.Response, done: bool = True) -> list[Json] | None:
    """None, if it is no stream of events."""
    if not response.headers["content-type"].startswith("text/event-stream"):
        return None
    data = [line.removeprefix("data: ") for line in response.text.split("\n") if line.startswith("data: ")]
    events = [json.loads(each) for each in data if each != "[DONE]"]
    for error in filter(None, (event.get("error") for event in events)):
        raise FaultError(error["code"])
    if done and data[-1] != "[DONE]":
        raise FaultError("cut short")
    return events


def question(number: int) -> str:
    return f"Tell me about duck {number}."


def noise(number: int, samples: int) -> np.ndarray:
    return np.random.default_rng(number).integers(-3000, 3000, size=samples, dtype="<i2")


def _wav(number: int) -> bytes:
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes(noise(number, 8000).tobytes())
    return file.getvalue()


def _png(number: int) -> bytes:
    pixels = np.random.default_rng(number).integers(256, size=(56, 56, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _messages(number: int, kind: str) -> list[Json]:
    content = [{"type": "text", "text": question(number)}]
    if kind in ("image", "audio"):
        media_type, data = ("image/png", _png(number)) if kind == "image" else ("audio/wav", _wav(number))
        content.append({"type": kind, kind: f"data:{media_type};base64,{base64.b64encode(data).decode()}"})
    return [{"role": "user", "content": content}]


def chat(kind: str, number: int, tokens: int, stream: bool, route: str = "/v1/chat/completions") -> Post:
    """`kind` is text, image, audio, speech, json or tools."""
    messages, options = _messages(number, kind), {"temperature": 1.0, "seed": number}
    properties = {"n": {"const": number}, "wet": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    schema["additionalProperties"] = False
    if kind == "speech":
        options |= {"max_speech_tokens": tokens, "speech_quality": "fast"}
    elif kind == "json":
        options["response_format"] = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    elif kind == "tools":
        tools = [{"type": "function", "function": {"name": "feed", "parameters": schema}}]
        options |= {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    limit = LONG if kind in ("json", "tools") else tokens  # the schema ends these
    voice = "Chelsie" if kind == "speech" else None
    body = {"messages": messages, "stream": stream, "max_tokens": limit, **options}
    body |= {"audio": {"voice": voice, "format": "pcm16"}} if voice else {}

    def from_engine(omni: Omni) -> Answer:
        run, answer = (omni.stream, of_stream) if stream else (omni.generate, of_reply)
        return answer(run(messages, max_new_tokens=limit, voice=voice, **options))

    return Post(route, body, from_engine, _read_chat, BAD_CHAT, {"max_tokens": LONG})


def _read_chat(response: httpx.Response) -> Answer:
    if events := _events(response):
        parts = [event["choices"][0]["delta"] for event in events]
    else:
        parts = [response.json()["choices"][0]["message"]]
    text = "".join(part.get("content") or part.get("audio", {}).get("transcript", "") for part in parts)
    functions = [call["function"] for part in parts for call in part.get("tool_calls", [])]
    calls = "".join(function.get("name", "") + function["arguments"] for function in functions)
    pcm = b"".join(base64.b64decode(part.get("audio", {}).get("data", "")) for part in parts)
    return Answer(text + calls, pcm)


def responses(number: int, tokens: int, stream: bool) -> Post:
    def read(response: httpx.Response) -> Answer:
        events = _events(response, done=False)
        whole = events[-1].get("response", {}) if events else response.json()
        if whole.get("status") not in ("completed", "incomplete"):
            raise FaultError("cut short")
        text = whole["output"][0]["content"][0]["text"]
        if events and "".join(event.get("delta", "") for event in events) != text:
            raise FaultError("deltas that differ from the text")
        return Answer(text)

    options = {"temperature": 1.0, "seed": number}
    return Post(
        "/v1/responses",
        {"input": question(number), "max_output_tokens": tokens, "stream": stream, **options},
        lambda omni: of_reply(omni.generate(_messages(number, "text"), max_new_tokens=tokens, **options)),
        read,
        [{"input": []}, {"input": [{"type": "item_reference"}]}, {"previous_response_id": "resp_1"}],
        {"max_output_tokens": LONG},
    )


def tokenize(number: int, tokens: int, stream: bool) -> Post:
    """It has no stream, so those get a picture."""
    messages = [{"role": "system", "content": "Quack, quack! " * number}]  # so that each has its own count
    messages += _messages(number, "image" if stream else "text")
    return Post(
        "/tokenize",
        {"messages": messages},
        lambda omni: Answer(str(omni.count(messages).prompt_tokens)),
        lambda response: Answer(str(response.json()["count"])),
        [*BAD_CHAT[:3], {"prompt": "Both"}],
    )


def speak(number: int, tokens: int, stream: bool) -> Post:
    def read(response: httpx.Response) -> Answer:
        if events := _events(response):
            return Answer("", b"".join(base64.b64decode(event.get("audio", "")) for event in events))
        return Answer("", response.content)

    options = {"voice": "Ethan", "max_speech_tokens": tokens, "speech_quality": "fast", "seed": number}
    form = {"response_format": "pcm", "stream_format": "sse" if stream else "audio"}
    return Post(
        "/v1/audio/speech",
        {"input": question(number), **form, **options},
        lambda omni: Answer("", of_stream(omni.stream_speech(question(number), **options)).pcm),
        read,
        [{"input": ""}, {"voice": "Nobody"}, {"speed": 100}, {"response_format": "midi"}],
        {"max_speech_tokens": LONG},
    )


def transcription(number: int, tokens: int, stream: bool) -> Post:
    def read(response: httpx.Response) -> Answer:
        events = _events(response)
        return Answer((events[-1] if events else response.json())["text"])

    options = {"temperature": 1.0, "seed": number}
    return Post(
        "/v1/audio/transcriptions",
        {"stream": stream, **options},
        lambda omni: Answer(omni.transcribe(_wav(number), **options).text),
        read,
        [{"language": "Duckish"}, {"response_format": "midi"}],
        file=_wav(number),
    )
