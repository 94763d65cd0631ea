"""By hand: vLLM and vllm-neuron themselves, over the NxDI double. See "Evidence" in docs/vllm.md.

It is known to pass with the source of vllm-neuron 0.5.0 from the fork whn09/vllm-neuron at 3afb0a9.
Version 0.5.3 is untested.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import openai
import pytest

from support import nxdi_double

pytestmark = pytest.mark.real_vllm

ENVIRONMENT = "QWEN25_OMNI_VLLM_ENV"
# Otherwise vLLM reports its use, and points a socket at a public address to learn its own.
LOOPBACK_ONLY = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
}
CONTEXT, TOKENS = 256, 16
QUESTIONS = [
    "What is the capital of France?",
    "Write a poem about the sea.",
    "Why is the sky blue? Explain it to a child who has never thought about light before.",
    "Name three fruits.",
]
SAMPLERS = {"host": None, "device": {"dynamic": True}}
WILD = {"temperature": 2.0, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def program():
    if ENVIRONMENT not in os.environ:
        pytest.skip(f"set {ENVIRONMENT} to an environment with vLLM, vllm-neuron and this package")
    return Path(os.environ[ENVIRONMENT]) / "bin" / "qwen25-omni"


@pytest.fixture(scope="module")
def expected(program, build, trained_standin):
    command = [Path(sys.executable).with_name("qwen25-omni"), "run", build(trained_standin), "--json"]
    command += ["--max-new-tokens", str(TOKENS), "--prompt"]
    replies = [json.loads(subprocess.check_output([*command, each]))["text"] for each in QUESTIONS]
    assert len(set(replies)) == len(QUESTIONS)
    return replies


@pytest.fixture(scope="module", params=SAMPLERS)
def sampler(request):
    return request.param


@pytest.fixture(scope="module")
def ask(program, trained_standin, sampler, tmp_path_factory):
    with serving(program, trained_standin, sampler, tmp_path_factory.mktemp("vllm")) as client:

        def ask(content, **settings):
            settings = {"temperature": 0, "max_tokens": TOKENS, **settings}
            messages = [{"role": "user", "content": content}]
            reply = client.chat.completions.create(model=str(trained_standin), messages=messages, **settings)
            return reply if settings.get("stream") else reply.choices[0].message.content

        yield ask


@contextmanager
def serving(program, checkpoint, sampler, folder):
    nxdi_double.install(folder / "site")
    nxdi_double.install_platform(folder / "site")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    overrides = {"override_neuron_config": {"on_device_sampling_config": SAMPLERS[sampler]}}
    command = [program, "vllm", checkpoint, "--cache-dir", folder / "cache", "--"]
    command += f"--port {port} --dtype float32 --max-model-len {CONTEXT} --max-num-seqs 4".split()
    command += ["--additional-config", json.dumps(overrides)]
    variables = {**os.environ, **LOOPBACK_ONLY, "PYTHONPATH": str(folder / "site")}
    server = subprocess.Popen(command, env=variables, start_new_session=True)
    try:
        with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0) as client:
            wait_for(client, server)
            yield client
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def wait_for(client, server):
    deadline = time.monotonic() + 600
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(openai.APIConnectionError):
            return client.models.list()
        time.sleep(0.5)
    pytest.fail("vLLM did not start: see its output")


@contextmanager
def wild_neighbour(ask):
    """An older request, which samples wildly for as long as the block lasts."""
    with ask(QUESTIONS[1], **WILD, max_tokens=CONTEXT - 64, stream=True) as stream:
        next(stream)
        yield


def test_greedy_replies_equal_those_of_run(expected, ask):
    assert [ask(question) for question in QUESTIONS] == expected


def test_four_at_once_equal_those_of_run(expected, ask):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, QUESTIONS)) == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}], "multimodal"),
        ([{"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}], "multimodal"),
        ([{"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}}], "multimodal"),
        ("word " * CONTEXT, str(CONTEXT)),
    ],
    ids=["image", "audio", "video", "too long"],
)
def test_a_bad_request_gets_400_and_the_engine_lives_on(content, cause, expected, ask):
    with pytest.raises(openai.BadRequestError, match=cause):
        ask(content)
    assert ask(QUESTIONS[0]) == expected[0]


def test_each_request_keeps_its_own_sampling_settings(expected, ask):
    with wild_neighbour(ask), ThreadPoolExecutor(3) as pool:
        greedy = pool.submit(ask, QUESTIONS[2])
        wild = pool.submit(ask, QUESTIONS[2], **WILD)
        narrow = pool.submit(ask, QUESTIONS[3], temperature=2.0, extra_body={"top_k": 1})
        assert greedy.result() == expected[2] != wild.result()
        assert narrow.result() == expected[3]


def test_a_seed_repeats_its_reply_in_any_company(sampler, ask):
    if sampler == "device":
        pytest.skip("sampling on the device takes no seed")
    alone = ask(QUESTIONS[1], **WILD, seed=1)
    with wild_neighbour(ask):
        assert ask(QUESTIONS[1], **WILD, seed=1) == alone != ask(QUESTIONS[1], **WILD, seed=2)


def test_min_p_applies_to_its_own_request(sampler, expected, ask):
    if sampler == "device":
        pytest.skip("sampling on the device has no min_p")
    with wild_neighbour(ask):
        assert ask(QUESTIONS[2], temperature=2.0, extra_body={"min_p": 1.0}) == expected[2]
