"""`serve`, set up from the environment."""

from unittest.mock import patch

import click
import pytest

from qwen25_omni_neuron.cli.main import cli


def settings_from(variables, *arguments):
    with patch.dict("os.environ", {f"QWEN25_OMNI_{name}": value for name, value in variables.items()}):
        return cli.commands["serve"].make_context("serve", list(arguments)).params


def test_every_parameter_of_serve_can_come_from_a_variable(tmp_path):
    texts = {
        "LOG_LEVEL": "ERROR",
        "LOG_FORMAT": "json",
        "SPEECH_QUALITY": "live",
        "ALLOW_FOLDER": str(tmp_path),
        "ALLOW_ANONYMOUS": "1",
        "EXACT_PROMPT": "1",
    }
    flags = [each.opts[0] for each in cli.commands["serve"].params if isinstance(each, click.Option)]
    names = [flag[2:].upper().replace("-", "_") for flag in flags]
    variables = {name: texts.get(name, "7") for name in names}
    arguments = [f"{flag}={variables[name]}" for flag, name in zip(flags, names, strict=True)]
    for flag in ("--allow-anonymous", "--exact-prompt"):  # they take no value
        arguments[flags.index(flag)] = flag
    assert settings_from(variables | {"COMPILED": "here"}) == settings_from({}, "here", *arguments)


def test_a_flag_wins_a_list_has_commas_and_a_bad_value_names_its_variable():
    variables = {
        "PORT": "1",
        "HOST": "",
        "ALLOW_HOST": "a.example:80, b.example,",
        "SERVED_MODEL_NAME": "my omni",
    }
    settings = settings_from(variables, "here", "--port=2")
    assert (settings["port"], settings["host"]) == (2, "127.0.0.1")
    assert settings["allowed_hosts"] == ("a.example:80", "b.example")
    assert settings["served_model_name"] == ("my omni",)
    with pytest.raises(click.BadParameter) as refused:
        settings_from({"PORT": "tcp://10.0.0.1:8000"}, "here")
    assert "QWEN25_OMNI_PORT" in refused.value.format_message()
