"""`qwen25-omni lower` on the real models' sizes, against counts worked out by hand."""

import io
import json
from contextlib import redirect_stdout
from unittest.mock import patch

import pytest

from qwen25_omni_neuron.checkpoint.source import open_checkpoint
from qwen25_omni_neuron.cli.main import main
from qwen25_omni_neuron.components.settings import COMPONENTS
from qwen25_omni_neuron.diagnostics.lower.projection import voices
from support.hlo_sizes import real_config, write_real_config
from support.shared import real_checkpoint

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["7b", "3b"])
def size(request):
    return request.param


@pytest.fixture(scope="module")
def report(size, tmp_path_factory):
    folder = write_real_config(tmp_path_factory.mktemp("config"), size)
    with (
        patch.multiple(voices, CROWD=1, ROUNDS=1),  # test_simulation.py has the crowds
        redirect_stdout(io.StringIO()) as out,
        pytest.raises(SystemExit) as stopped,
    ):
        main(["lower", str(folder), "--json"])
    assert stopped.value.code == 0
    return json.loads(out.getvalue())


def graph_of(report, component, bucket):
    (graph,) = (
        each for each in report["graphs"] if (each["component"], each["bucket"]) == (component, bucket)
    )
    return graph


def thinker_matrices(config):
    """Values in one rank's layer matrices and in its head. Both models leave a rank one KV head."""
    layer = 2 * config.hidden_size // 4 + 2 * config.head_dim + 3 * config.intermediate_size // 4
    return config.num_hidden_layers * config.hidden_size * layer, config.hidden_size * config.vocab_size // 4


def test_these_sizes_are_the_real_ones(size):
    real = open_checkpoint(real_checkpoint(size), weights=False).config
    assert [real_config(size).of(name) for name in COMPONENTS] == [real.of(name) for name in COMPONENTS]


def test_few_graphs_no_violation_and_it_fits(report):
    assert {graph["component"] for graph in report["graphs"]} == set(COMPONENTS)
    assert len(report["graphs"]) <= 40
    assert [each for graph in report["graphs"] for each in graph["violations"]] == []
    assert report["memory"]["total"] < report["memory"]["limit"] == 24e9


def test_each_hot_call_of_the_default_back_end_is_one_program(report):
    assert report["settings"]["backend"] == "neuron-native"
    assert report["programs"] == 70  # each costs compile time, and docs/trainium.md gives this count
    for graph in report["graphs"]:
        if graph["bucket"].startswith(("decode_", "steps_", "blocks_")):
            assert (graph["launches"], graph["fences"]) == (1, 0)
    chunk = graph_of(report, "talker", "prefill_128x2048")
    assert (chunk["launches"], chunk["fences"]) == (1 + 24 // 4 + 1, 2)  # into the layers, and into the head


def test_two_all_reduces_a_layer(report, size):
    layers = {"thinker": {"7b": 28, "3b": 36}[size], "talker": 24, "vision": 32, "audio": 32}
    for graph in (each for each in report["graphs"] if each["component"] in layers):
        name = graph["component"]
        steps = 4 if graph["bucket"].startswith("steps_") else 1
        assert graph["collectives"] == {
            "all_reduce": 2 * steps * layers[name] + (name == "vision"),  # and one in the merger
            "all_gather": steps * (name in ("thinker", "talker")),
        }


@pytest.mark.parametrize(("bucket", "evaluations"), [("blocks_32", 1), ("blocks_2_evaluations_4", 4)])
def test_the_dit_gathers_three_times_an_evaluation(report, bucket, evaluations):
    assert graph_of(report, "dit", bucket)["collectives"] == {"all_reduce": 0, "all_gather": 3 * evaluations}


@pytest.mark.parametrize(
    ("bucket", "batch", "tokens", "length"),
    [("prefill_512x8192", 1, 512, 8192), ("decode_1x2048", 1, 1, 2048), ("decode_16x8192", 16, 1, 8192)],
)
def test_the_thinkers_cost(report, size, bucket, batch, tokens, length):
    config, graph = real_config(size).thinker, graph_of(report, "thinker", bucket)
    rows, depth, width = batch * tokens, config.num_hidden_layers, config.hidden_size
    layers, head = thinker_matrices(config)
    attention = depth * 2 * (length + tokens) * width // 4  # over the cache, and over the new tokens
    assert graph["flops"] == 2 * (rows * (layers + attention) + batch * head)
    assert graph["flops_by_dtype"] == {"bf16": graph["flops"]}
    assert graph["collective_bytes"]["all_reduce"] == 2 * depth * rows * width * 4

    vectors = depth * (2 * width + width // 4 + 2 * 128) + width
    cache_row = depth * 2 * 128 * 2
    assert graph["traffic"] == {
        "weights": 2 * (layers + head + vectors),
        "cache_read": batch * length * cache_row,
        "cache_written": rows * cache_row,
        "inputs": 2 * rows * (width + 2 * 128) + 4 * (batch * length // 128 + 3 * rows + batch + length),
        "outputs": 2 * batch * config.vocab_size + 2 * rows * width,
    }
    assert graph["bytes"] == sum(graph["traffic"].values())


def test_only_the_rows_read_from_a_table_count(report):
    held = report["memory"]["components"]["talker"]["weights"]
    assert held - graph_of(report, "talker", "decode_8x2048")["traffic"]["weights"] == (8448 - 8) * 896 * 2


def test_four_steps_read_the_cache_four_times(report):
    one, four = (graph_of(report, "talker", f"{kind}_16x12290")["traffic"] for kind in ("decode", "steps"))
    assert (four["cache_read"], four["cache_written"]) == (4 * one["cache_read"], 4 * one["cache_written"])


def test_the_audio_encoders_flops(report, size):
    width, output = 1280, real_config(size).audio.output_dim
    convolutions = 200 * 3 * 128 * width + 100 * 3 * width * width
    layer = 100 * (4 * width * width + 2 * width * 5120 + 2 * 100 * width) // 4
    chunk = convolutions + 32 * layer + 50 * width * output
    assert graph_of(report, "audio", "chunks_4")["flops"] == 2 * 4 * chunk


def test_a_streamed_reply_takes_few_calls_and_the_dit_few_collectives(report):
    speech = report["projection"]["speech"][0]
    assert (speech["quality"], speech["streamed"], speech["reply_tokens"]) == ("high", True, 30)
    assert 450 / 4 < speech["graph_calls"] <= 260
    assert 36 * 3 < speech["collectives"]["dit"] <= 1000
