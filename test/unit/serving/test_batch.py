import codecs
import io
import json

import pytest

from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.serving.batch.input import IdSet, lines_to_run
from qwen25_omni_neuron.serving.batch.output import locked, open_output
from support.batches import line, results, run
from support.builds import user
from support.files import web_server
from support.media import write_wav
from support.responses import checked_response


def test_bad_lines_are_recorded_and_a_rerun_does_only_what_is_left(compiled, omni, tmp_path):
    good = [line(f"q{index}") for index in range(10)]
    good.append(line("clip", "/v1/audio/transcriptions", file=str(tmp_path / "clip.wav")))
    bad = [b"{", b"[]", b"\xff", line("q0"), line("url", ["/v1/embeddings"])]
    (tmp_path / "in").write_bytes(codecs.BOM_UTF8 + b"\r\n".join([*good, b" ", *bad]))
    assert run(compiled, tmp_path) == 2
    first = results(tmp_path)
    assert {(r["error"]["line"], r["custom_id"], r["error"]["code"]) for r in first if r["error"]} == {
        (11, "clip", "media_not_found"),
        (13, None, "invalid_json"),
        (14, None, "invalid_request"),
        (15, None, "invalid_json"),
        (16, None, "duplicate_custom_id"),
        (17, "url", "invalid_request"),
    }

    *kept, torn = (result for result in first if not result["error"])
    left = [*(result for result in first if result["error"]), *kept, torn]
    (tmp_path / "out").write_text("\n".join(map(json.dumps, left))[:-20])
    (tmp_path / "in").write_bytes(b"\n".join(good))
    write_wav(tmp_path / "clip.wav")
    assert run(compiled, tmp_path) == 0
    second = results(tmp_path)
    assert second[:9] == kept
    assert sorted(result["custom_id"] for result in second[9:]) == ["clip", torn["custom_id"]]
    bodies = {result["custom_id"]: result["response"]["body"] for result in second}
    assert bodies.pop("clip")["usage"]["input_token_details"]["audio_tokens"] == 25
    for name, body in bodies.items():
        assert body["choices"][0]["message"]["content"] == omni.generate(user(name), max_new_tokens=4).text

    assert run(compiled, tmp_path) == 0
    assert results(tmp_path) == second


def test_a_batch_takes_responses(compiled, omni, tmp_path):
    body = {"url": "/v1/responses", "input": "Hi", "max_output_tokens": 4}
    (tmp_path / "in").write_bytes(line("whole", **body) + b"\n" + line("streamed", **body, stream=True))
    assert run(compiled, tmp_path) == 2
    bodies = {result["custom_id"]: result["response"]["body"] for result in results(tmp_path)}
    assert checked_response(bodies["whole"]).output_text == omni.generate(user("Hi"), max_new_tokens=4).text
    assert bodies["streamed"]["error"]["param"] == "stream"


def test_a_batch_downloads_recordings_and_names_options_as_they_were_written(compiled, tmp_path):
    with web_server() as site:
        site.routes["/clip"] = write_wav(tmp_path / "clip.wav").read_bytes()
        lines = [
            line("clip", "/v1/audio/transcriptions", file_url=f"{site.url}/clip"),
            line("long", messages=user("Hi"), max_completion_tokens=5000),
        ]
        (tmp_path / "in").write_bytes(b"\n".join(lines))
        assert run(compiled, tmp_path, "--allow-host", site.host) == 2
    bodies = {result["custom_id"]: result["response"]["body"] for result in results(tmp_path)}
    assert bodies["clip"]["usage"]["input_token_details"]["audio_tokens"] == 25 and site.seen == ["/clip"]
    assert bodies["long"]["error"]["param"] == "max_completion_tokens"
    assert "lower max_completion_tokens to" in bodies["long"]["error"]["message"]


def test_shards_share_out_every_line_once():
    file = io.BytesIO(b"\n".join([*(line(f"q{index % 50}") for index in range(60)), b"{"]))
    shards = [list(lines_to_run(file, (k, 3), IdSet())) for k in (1, 2, 3)]
    assert all(shards)
    assert sorted(each.number for shard in shards for each in shard) == list(range(1, 62))
    assert sum(each.problem is None for shard in shards for each in shard) == 50


@pytest.mark.slow
def test_flags_give_the_models_names_and_the_defaults(compiled, tmp_path):
    (tmp_path / "in").write_bytes(line("a", model="b", messages=user("Hi"), voice="alloy"))
    names = ["--served-model-name=a", "--served-model-name=b"]
    defaults = ["--max-new-tokens=2", "--max-speech-tokens=3", "--speech-quality=fast"]
    assert run(compiled, tmp_path, *names, *defaults) == 0
    body = results(tmp_path)[0]["response"]["body"]
    assert body["model"] == "a"
    assert body["usage"]["completion_tokens_details"] == {"text_tokens": 2, "audio_tokens": 2}


def test_the_input_is_read_lazily():
    file = io.BytesIO(line("a") + b"\n" + line("b"))
    next(lines_to_run(file, (1, 1), IdSet()))
    assert file.read() == line("b")


@pytest.mark.parametrize("content", [line("a") + b"\n", b"notes"])
def test_a_file_that_holds_no_results_is_left_alone(tmp_path, content):
    (tmp_path / "out").write_bytes(content)
    with pytest.raises(InputError, match="not a batch result"), open_output(tmp_path / "out", bool, IdSet()):
        pass
    assert [path.read_bytes() for path in tmp_path.iterdir() if path.suffix != ".lock"] == [content]


def test_two_runs_cannot_share_an_output(tmp_path, capsys):
    (tmp_path / "in").write_bytes(line("a"))
    with locked(tmp_path / "out"):
        assert run("unused", tmp_path) == 2
    assert "Another run is writing" in capsys.readouterr().err


@pytest.mark.parametrize("shard", ["0/2", "3/2", "2"])
def test_a_bad_shard_is_refused(tmp_path, capsys, shard):
    (tmp_path / "in").touch()
    assert run("unused", tmp_path, "--shard", shard) == 2
    assert "K from 1 to N" in capsys.readouterr().err
