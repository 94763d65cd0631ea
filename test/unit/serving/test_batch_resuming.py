"""Which results a rerun keeps, and what its summary tells."""

import json
import os
import shutil
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qwen25_omni_neuron.inputs.messages.parsing import MediaItem
from qwen25_omni_neuron.inputs.sources.damage import damage_warning
from qwen25_omni_neuron.serving.batch.fingerprints import Fingerprints
from qwen25_omni_neuron.serving.batch.summary import Summary, kind_of
from qwen25_omni_neuron.serving.config import ServerConfig
from support.batches import line, results, run
from support.builds import user
from support.media import write_picture
from support.saved_forms import editing

HI = {"messages": user("Hi")}
LIMITED = {**HI, "max_tokens": 2}
SCHEMA = {"type": "object", "properties": {"name": {"const": "a rather long name"}}, "required": ["name"]}
AS_JSON = {"type": "json_schema", "json_schema": {"name": "duck", "schema": SCHEMA}}
TOOLS = [{"type": "function", "function": {"name": "greet", "parameters": SCHEMA}}]


def write(folder, *lines):
    (folder / "in").write_bytes(b"\n".join(lines))


def by_id(folder, name="out"):
    return {result["custom_id"]: result for result in results(folder, name)}


def fingerprint(body, **flags):
    model = SimpleNamespace(identity=lambda speech: "speaker" if speech else "writer")
    return Fingerprints(model, ServerConfig(compiled="", **flags)).of({"url": "/", "body": body})


def test_only_lines_whose_request_or_file_changed_are_run_again(compiled, omni, tmp_path, capsys):
    def picture(name):
        image = str(write_picture(tmp_path / f"{name}.png"))
        return line(name, messages=user({"type": "image", "image": image}), max_tokens=2)

    pictures = [picture(name) for name in ("touched", "redrawn", "deleted")]
    write(tmp_path, line("same"), line("edited"), line("removed"), *pictures)
    assert run(compiled, tmp_path) == 0
    first = by_id(tmp_path)
    write(tmp_path, *pictures, line("edited", **LIMITED), line("same"))
    os.utime(tmp_path / "touched.png", (0, 0))
    write_picture(tmp_path / "redrawn.png", seed=1)
    (tmp_path / "deleted.png").unlink()
    assert run(compiled, tmp_path) == 0
    second, said = by_id(tmp_path), capsys.readouterr().err
    assert len(results(tmp_path)) == 6
    assert {name for name in first if second[name] != first[name]} == {"edited", "redrawn"}
    text = second["edited"]["response"]["body"]["choices"][0]["message"]["content"]
    assert text == omni.generate(user("Hi"), max_new_tokens=2).text
    assert by_id(tmp_path, "out.replaced") == {name: first[name] for name in ("edited", "redrawn")}
    for words in ("a changed request", "a changed file", "cannot be read now", "has no line"):
        assert sum(words in each and " 1 result " in each for each in said.splitlines()) == 1


def test_another_model_runs_the_lines_again_and_a_moved_one_does_not(compiled, standin, tmp_path, capsys):
    weights = shutil.copytree(standin, tmp_path / "weights")
    write(tmp_path, line("a"))
    assert run(compiled, tmp_path) == 0
    first = results(tmp_path)
    assert run(compiled, tmp_path, f"--weights={tmp_path / 'misspelt'}") == 2
    assert run(compiled, tmp_path, f"--weights={weights}") == 0
    assert results(tmp_path) == first
    with editing(weights / "chat_template.json") as saved:
        saved["chat_template"] += "Well,"
    assert run(compiled, tmp_path, f"--weights={weights}") == 0
    assert "a changed model" in capsys.readouterr().err
    assert results(tmp_path) != first == results(tmp_path, "out.replaced")

    with (tmp_path / "out").open("ab") as file:  # how the docs say to undo it
        file.write((tmp_path / "out.replaced").read_bytes())
    assert run(compiled, tmp_path) == 0
    assert results(tmp_path) == first


def test_results_of_an_earlier_release_are_kept_but_for_cut_json(compiled, tmp_path, capsys):
    def stored(name, **more):
        choice = {"index": 0, "message": {"role": "assistant", "content": "{"}, "finish_reason": "length"}
        response = {"status_code": 200, "request_id": "req_1", "body": {"choices": [choice], **more}}
        return {"id": "batch_req_1", "custom_id": name, "response": response, "error": None}

    cut = "The token limit cut the reply in its JSON, which may not parse. Allow more tokens."
    earlier = [json.dumps(each) + "\n" for each in (stored("a"), stored("b"), stored("c", warnings=[cut]))]
    (tmp_path / "out").write_text("".join(earlier))
    write(tmp_path, *map(line, "abcd"))
    assert run(compiled, tmp_path) == 0
    assert (tmp_path / "out").read_text().startswith(earlier[0] + earlier[1])
    assert sorted(each["custom_id"] for each in results(tmp_path)[2:] if each["fingerprint"]) == ["c", "d"]
    assert "Kept 2 results unchecked, because an earlier release" in capsys.readouterr().err


def test_cut_json_fails_and_the_summary_counts_every_run(compiled, tmp_path, capsys):
    text_format = {"format": {"type": "json_schema", "schema": SCHEMA}}

    def write_with(limit):
        write(
            tmp_path,
            line("json", **HI, response_format=AS_JSON, max_tokens=limit),
            line("call", **HI, tools=TOOLS, tool_choice="required", max_tokens=limit),
            line("response", "/v1/responses", input="Hi", text=text_format, max_output_tokens=limit),
            *(line(f"top_k {k}", **LIMITED, top_k=k) for k in (2, 3)),
            line("min_p", "/v1/responses", input="Hi", max_output_tokens=2, min_p=0.1),
        )

    write_with(3)
    for _ in range(2):
        before = by_id(tmp_path) if (tmp_path / "out").exists() else {}
        assert run(compiled, tmp_path) == 2
        failed = {name: each for name, each in by_id(tmp_path).items() if each["error"]}
        assert failed.keys() == {"json", "call", "response"}
        assert {each["error"]["code"] for each in failed.values()} == {"incomplete_json"}
        assert all(each != before.get(name) for name, each in failed.items())
        assert failed["json"]["response"]["body"]["choices"][0]["message"]["content"].startswith("{")
        said = capsys.readouterr().err
        assert "3 succeeded, 3 of them cut short, and 3 failed." in said
        assert "Warning: 2 results, such as 'top_k " in said
        assert "Warning: 1 result, such as 'min_p': min_p has no effect" in said
    write_with(200)
    assert run(compiled, tmp_path) == 0
    assert "6 succeeded, 3 of them cut short, and 0 failed." in capsys.readouterr().err


def test_a_cut_transcript_counts_and_so_does_a_warning_once_for_each_line():
    summary, warnings = Summary(), [f"The image '{name}' is damaged." for name in "ab"]
    for body in ({"cut": [{"start": 0, "end": 1}]}, {"warnings": warnings}):
        summary.add({"custom_id": "a", "response": {"body": body}, "error": None})
    assert [each.partition(", such")[0] for each in summary.report()] == [
        "2 succeeded, 1 of them cut short, and 0 failed.",
        "Cut: 1 result",
        "Warning: 1 result",
    ]


@given(st.text("a 1'\"\\\né.:/") | st.just("data:,"), st.integers(0, 10**4), st.floats(0, 10**5))
def test_a_warnings_kind_does_not_depend_on_its_file_or_its_numbers(source, index, seconds):
    def warning(source, index, seconds, stand_in="silence fills the gap"):
        item = MediaItem("audio", source, {}, f"messages[{index}].content[0]")
        return kind_of(damage_warning(item, 0, 1, f"{seconds:,.1f} s", stand_in))

    assert (
        warning(source, index, seconds) == warning("a.wav", 0, 1) != warning("a.wav", 0, 1, "it is skipped")
    )


@pytest.mark.parametrize(
    "body",
    [
        lambda path: {"file": path},
        lambda path: {"file_url": f"file://{path.replace(' ', '%20')}"},
        lambda path: {"messages": user({"type": "image_url", "image_url": {"url": f"file://{path}"}})},
        lambda path: {"messages": user({"type": "video", "video": ["data:,", path]})},
        lambda path: {"messages": user({"type": "audio_embeds", "audio_embeds": path})},
        lambda path: {"messages": [{"role": "assistant", "audio": {"id": "a"}}, *user({"audio": "~/a b"})]},
        lambda path: {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": path}]}]},
    ],
)
def test_a_local_file_counts_however_it_is_named(body, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    seen = set()
    for content in ("one", "two"):
        (tmp_path / "a b").write_text(content)
        seen.update(fingerprint(body(str(tmp_path / "a b")))["files"])
    assert len(seen - {None}) == 2


def test_a_pipe_is_left_for_the_request_to_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert fingerprint({"file": str(tmp_path / "pipe")})["files"] == [None]


@pytest.mark.parametrize(
    ("flag", "uses_it", "does_not"),
    [
        ({"max_new_tokens": 5}, HI, LIMITED),
        ({"max_new_tokens": 5}, {"input": "Hi"}, {"file": "a.wav"}),
        ({"max_pixels": 5000}, {"messages": user({"image": "a"})}, {"messages": user({"audio": "a"})}),
        ({"temperature": 0.5}, {"input": "Hi"}, {"file": "a.wav"}),
        ({"repetition_penalty": 1.1}, HI, {**HI, "repetition_penalty": 1}),
        ({"speech_quality": "fast"}, {**HI, "modalities": ["audio"]}, HI),
        (
            {"max_speech_tokens": 5},
            {**HI, "voice": "Ethan"},
            {**HI, "voice": "Ethan", "max_speech_tokens": 9},
        ),
    ],
)
def test_a_default_flag_counts_for_the_lines_that_use_it(flag, uses_it, does_not):
    assert fingerprint(uses_it, **flag) != fingerprint(uses_it)
    assert fingerprint(does_not, **flag) == fingerprint(does_not)


def test_the_order_of_keys_counts_only_in_a_schema():
    assert fingerprint({"seed": 1, **HI}) == fingerprint({**HI, "seed": 1})
    assert fingerprint({"response_format": {"a": 1, "b": 2}}) != fingerprint(
        {"response_format": {"b": 2, "a": 1}}
    )


def test_a_fingerprint_stays_as_stored_results_have_it():
    assert fingerprint({**LIMITED, "voice": "Ethan"}) == {
        "request": "d46f6d4a6d733e9fe5e67412d4a83e44",
        "model": "speaker",
        "files": [],
    }


_KEYS = st.sampled_from(["messages", "input", "content", "type", "file", "image", "video", "url", "role"])
_JSON = st.recursive(
    st.none() | st.integers() | _KEYS | st.text("~\0%:", max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_KEYS, inner, max_size=3),
)


@given(_JSON)
def test_a_malformed_body_is_left_for_its_route_to_refuse(body):
    assert fingerprint(body)["model"] == "writer"
