"""The two promises of docs/api.md. Add to this file and to test/data; change neither."""

import asyncio
import json
import logging
import shutil
from contextlib import closing
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
import torch
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import load_file, save_file

import qwen25_omni_neuron
from qwen25_omni_neuron import (
    AsyncOmni,
    AudioChunk,
    CompiledModelError,
    Embedding,
    EngineError,
    InputError,
    Omni,
    OmniError,
    Reply,
    TextDelta,
    TokenCount,
    ToolCall,
    ToolCallDelta,
    Transcript,
    compile_model,
)
from qwen25_omni_neuron.cli.main import cli
from qwen25_omni_neuron.serving.app import create_app
from qwen25_omni_neuron.serving.config import ServerConfig
from qwen25_omni_neuron.serving.service import Service
from support.builds import SMALL, user
from support.media import picture, sound

DATA = Path(__file__).parents[1] / "data"

OPTIONS = {
    "voice": "Ethan",
    "max_new_tokens": 3,
    "max_speech_tokens": 5,
    "temperature": 0.7,
    "top_k": 20,
    "top_p": 0.9,
    "repetition_penalty": 1.1,
    "stop": ["no such text"],
    "speech_temperature": 0.5,
    "speech_quality": "fast",
    "use_audio_in_video": None,
    "seed": 0,
    "min_p": 0.05,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.5,
    "logit_bias": {5: -1},
    "logprobs": True,
    "top_logprobs": 2,
    "ignore_eos": True,
    **dict.fromkeys(("user", "safety_identifier", "prompt_cache_key", "cache_salt"), "ada"),
}

ROUTES = [
    ("POST", "/v1/chat/completions", 503),
    ("POST", "/v1/responses", 503),
    ("POST", "/v1/completions", 503),
    ("POST", "/v1/score", 503),
    ("POST", "/tokenize", 503),
    ("POST", "/v1/audio/transcriptions", 503),
    ("POST", "/v1/audio/translations", 503),
    ("POST", "/v1/audio/speech", 503),
    ("GET", "/v1/models", 503),
    ("GET", "/v1/models/NAME", 503),
    ("GET", "/health", 503),
    ("GET", "/metrics", 200),
    ("GET", "/openapi.json", 200),
    ("GET", "/", 200),
    ("GET", "/ping", 503),
    ("POST", "/ping", 503),
    ("POST", "/invocations", 503),
]
METRICS = """requests queue_length running_requests sessions tokens cached_tokens device_seconds dry_seconds
    first_token_seconds first_audio_seconds real_time_factor"""
LOGGED = """id route status prompt_tokens cached_tokens text_tokens speech_tokens wait_seconds
    first_token_seconds first_audio_seconds dry_seconds total_seconds"""


def write_fixed_encoders(standin, folder):
    """A copy whose encoders' weights are small binary fractions: the same on any CPU and in any release."""
    shutil.copytree(standin, folder)
    for shard in folder.glob("*.safetensors"):
        tensors = load_file(shard)
        for name, values in tensors.items():
            if name.startswith(("thinker.visual.", "thinker.audio_tower.")):
                steps = torch.arange(values.numel()).reshape(values.shape) % 17
                tensors[name] = ((steps - 8) / 64).to(values.dtype)
        save_file({name: values.clone() for name, values in tensors.items()}, shard, {"format": "pt"})
    return folder


def write_adapter(standin, folder):
    config = json.loads((standin / "config.json").read_text())["thinker_config"]["text_config"]
    width, layer = config["hidden_size"], "base_model.model.model.layers.0.mlp.up_proj"
    tensors = {
        f"{layer}.lora_A.weight": torch.full((1, width), 0.01),
        f"{layer}.lora_B.weight": torch.full((config["intermediate_size"], 1), 0.01),
    }
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    options = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["up_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(options))
    return folder


def test_compiling_and_loading(standin, tmp_path):
    folder = compile_model(
        model=standin,
        output=tmp_path / "compiled",
        backend="cpu",
        tensor_parallel_size=1,
        max_model_len=SMALL["max_model_len"],
        max_num_seqs=4,
        dtype="float32",
        speech_dtype="float32",
        components=["thinker"],
        place={"thinker": "cpu"},
        buckets=SMALL["buckets"],
        compiler_flags={"thinker": "-O1"},
        weight_layout=True,
        revision=None,
        overwrite=True,
        progress=False,
    )
    assert folder == tmp_path / "compiled"
    lora = write_adapter(standin, tmp_path / "lora")
    omni = Omni.load(compiled=folder, weights=standin, lora=lora, chips="0", preload=True, progress=False)
    assert omni.generate(user("Hi"), max_new_tokens=1).audio is None
    omni.close()
    with pytest.raises(OmniError):
        omni.generate(user("Hi"))


def test_a_reply(omni):
    reply = omni.generate(messages=user("Hi"), **OPTIONS)
    assert isinstance(reply, Reply)
    assert isinstance(reply.text, str)
    assert (reply.audio.dtype, reply.audio.ndim, reply.sample_rate) == (np.float32, 1, 24000)
    assert {reply.finish_reason, reply.speech_finish_reason} <= {"stop", "length"}
    assert isinstance(reply.warnings, list)
    assert {"first_token", "first_audio", "total"} <= set(reply.timings)
    usage = reply.usage
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    made = usage.completion_tokens_details
    assert (made.text_tokens, made.audio_tokens) == (len(reply.token_ids), len(reply.codes))
    read = attrgetter("text_tokens", "audio_tokens", "image_tokens", "video_tokens")
    assert read(usage.prompt_tokens_details) == (usage.prompt_tokens, 0, 0, 0)
    assert usage.prompt_tokens_details.cached_tokens < usage.prompt_tokens
    first = reply.logprobs[0]
    assert (first.token_id, len(first.top_logprobs)) == (reply.token_ids[0], 2)
    assert first.logprob <= 0 and first.token == bytes(first.bytes).decode(errors="replace")


def test_a_stream(omni):
    with omni.stream(messages=user("Hi"), exact_speech=False, **OPTIONS) as stream:
        *events, reply = stream
    stream.close()
    assert "".join(event.text for event in events if isinstance(event, TextDelta)) == reply.text
    chunks = [event for event in events if isinstance(event, AudioChunk)]
    assert {chunk.sample_rate for chunk in chunks} == {24000}
    assert np.array_equal(np.concatenate([chunk.audio for chunk in chunks]), reply.audio)


def test_a_text_read_aloud(omni):
    options = {name: OPTIONS[name] for name in OPTIONS if "speech" in name or name in ("voice", "seed")}
    *_, streamed = omni.stream_speech(text="Hi", exact_speech=False, **options)
    assert omni.speak(text="Hi", **options).codes == streamed.codes


def test_a_transcript(omni):
    options = {"language": "de", "prompt": "Ente", "temperature": 0.7, "seed": 0}
    transcript = omni.transcribe(
        audio=sound(0.2), translate=True, subtitles=True, punctuation=True, **options
    )
    assert isinstance(transcript, Transcript) and isinstance(transcript.warnings, list)
    (segment,) = transcript.segments
    assert (segment.start, segment.end, segment.text) == (0, transcript.duration, transcript.text)
    assert transcript.srt().startswith("1\n") and transcript.vtt().startswith("WEBVTT\n")


def test_a_tool_call(omni):
    options = {"tool_choice": "now", "parallel_tool_calls": False, "response_format": {"type": "text"}}
    *_, delta, reply = omni.stream(
        user("Hi"), tools=[{"type": "function", "function": {"name": "now"}}], **options
    )
    (call,) = reply.tool_calls
    assert isinstance(call, ToolCall) and isinstance(delta, ToolCallDelta)
    assert (call.name, call.arguments, reply.finish_reason) == ("now", "{}", "tool_calls")
    assert (delta.index, delta.id, delta.name, delta.arguments[-1]) == (0, call.id, "now", "}")


def test_a_batch(omni):
    reply, error = omni.generate_batch(conversations=[user("Hi"), []], **OPTIONS)
    assert isinstance(reply, Reply) and isinstance(error, InputError)


def test_the_same_for_asyncio(compiled):
    async def use():
        loading = {"weights": None, "lora": None, "chips": None, "preload": False, "progress": False}
        async with await AsyncOmni.load(compiled=compiled, **loading) as omni:
            async with omni.stream(messages=user("Hi"), exact_speech=False, **OPTIONS) as stream:
                events = [event async for event in stream]
            await stream.aclose()
            results = [
                events[-1],
                await omni.generate(messages=user("Hi"), **OPTIONS),
                await omni.count(messages=user("Hi"), **OPTIONS),
                await omni.encode(item={"type": "image", "image": picture()}, use_audio_in_video=False),
            ]
        await omni.close()
        return results

    assert list(map(type, asyncio.run(use()))) == [Reply, Reply, TokenCount, Embedding]


def test_counting_and_encoding(omni, tmp_path):
    image = {"type": "image", "image": picture()}
    counted = omni.count(messages=user(image), **OPTIONS)
    assert isinstance(counted, TokenCount)
    (item,) = counted.items
    assert (item.place, item.modality, item.audio_tokens) == ("messages[0].content[0]", "image", 0)
    assert counted.prompt_tokens == counted.text_tokens + item.tokens
    assert (counted.max_model_len, counted.fits, counted.warnings) == (SMALL["max_model_len"], True, [])

    embedding = omni.encode(item=image, use_audio_in_video=False)
    assert isinstance(embedding, Embedding)
    assert (embedding.modality, embedding.tokens, embedding.warnings) == ("image", item.tokens, ())
    assert (embedding.grid, embedding.seconds_per_pair) == ((1, 3, 4), 0)
    embedding.save(path=tmp_path / "image.safetensors")
    assert torch.equal(load_file(tmp_path / "image.safetensors")["vision"], embedding.tensors["vision"])


def test_the_errors(omni):
    assert all(issubclass(kind, OmniError) for kind in (InputError, CompiledModelError, EngineError))
    assert (InputError.exit_code, CompiledModelError.exit_code, EngineError.exit_code) == (2, 3, 1)
    with pytest.raises(ValueError, match="1,024") as refusal:
        omni.generate(user("Hi"), max_new_tokens=2048)
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize("flag", ["--version", "--help", "-h"])
def test_the_command_names_itself(flag, capsys):
    assert cli.main([flag], prog_name="qwen25-omni", standalone_mode=False) == 0
    expected = qwen25_omni_neuron.__version__ if flag == "--version" else "Usage: qwen25-omni"
    assert expected in capsys.readouterr().out


def test_the_metrics_the_id_and_a_requests_line(compiled, caplog):
    caplog.set_level(logging.INFO, "qwen25_omni_neuron")
    service = Service(ServerConfig(compiled=str(compiled), load_options={"progress": False}))
    service.load(preload=False)
    body = {"messages": user("Hi"), "stream": True, "max_tokens": 3, "voice": "Ethan", "max_speech_tokens": 5}
    with closing(service), TestClient(create_app(service), base_url="http://127.0.0.1:8000") as client:
        response = client.post("/invocations", json=body | {"seed": 0}, headers={"X-Request-Id": "a"})
        families = {each.name for each in text_string_to_metric_families(client.get("/metrics").text)}
    assert response.headers["X-Request-Id"] == "a"
    assert {f"qwen25_omni_{name}" for name in METRICS.split()} <= families
    (fields,) = [each.fields for each in caplog.records if each.message == "request"]
    assert set(LOGGED.split()) <= set(fields)


def test_the_routes(compiled):
    """Before the model has loaded, a route that needs it answers 503, and only an unknown one 404."""
    app = create_app(Service(ServerConfig(compiled=str(compiled))))
    with TestClient(app, base_url="http://127.0.0.1:8000") as client:
        assert [(*route, client.request(*route, json={}).status_code) for *route, _ in ROUTES] == ROUTES
        assert client.get("/no-such-route").status_code == 404


def test_a_folder_of_format_1_opens_and_keeps_its_settings(standin, tmp_path):
    folder = shutil.copytree(DATA / "compiled-format-1", tmp_path / "compiled")
    before = json.loads((folder / "manifest.json").read_text())["settings"]
    Omni.load(folder, weights=standin, progress=False).close()
    compile_model(standin, folder, progress=False)
    after = json.loads((folder / "manifest.json").read_text())["settings"]
    assert before.pop("buckets").items() <= after["buckets"].items()
    assert before.items() <= after.items()
    with Omni.load(folder, progress=False) as omni:
        assert omni.count(user("Hi")).max_model_len == 256
        assert len(omni.generate(user("Hi"), max_new_tokens=1).token_ids) == 1


def test_an_embedding_of_format_1_is_accepted_by_its_encoders_alone(standin, compiled, omni, tmp_path):
    messages = user({"type": "video_embeds", "video_embeds": DATA / "video-format-1.safetensors"})
    options = {"use_audio_in_video": True, "max_new_tokens": 1}
    weights = write_fixed_encoders(standin, tmp_path / "weights")
    with Omni.load(compiled, weights=weights, progress=False) as owner:
        read = owner.generate(messages, **options).usage.prompt_tokens_details
    tensors = load_file(DATA / "video-format-1.safetensors")
    assert (read.video_tokens, read.audio_tokens) == (len(tensors["vision"]), len(tensors["audio"]))
    with pytest.raises(InputError, match="another model's") as refusal:
        omni.generate(messages, **options)
    assert refusal.value.code == "invalid_embedding"
