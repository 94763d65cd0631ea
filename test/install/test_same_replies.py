"""The newest environment gives the replies that the main one gives, in this same run."""

import os
import pickle
import subprocess
from importlib.metadata import version

import numpy as np
import pytest
import torch
from packaging.version import Version
from tokenizers import Tokenizer, pre_tokenizers

from qwen25_omni_neuron.inputs.prompt.tokenizer import load_tokenizer
from qwen25_omni_neuron.standin import write_standin
from support import replies
from support.saved_forms import stored_tensors

REQUESTS = ["text", "sampled text", "speech", "schema", "tool call", "transcript", "live session"]
ROUNDING = 1e-3  # of an output's largest value. It is verify's limit for float32.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("both")


@pytest.fixture(scope="module")
def expected(folder, pytestconfig):
    replies.write_checkpoints(folder / "newest")
    path = os.pathsep.join(str(pytestconfig.rootpath / name) for name in ("src", "test"))
    command = [os.environ["QWEN25_OMNI_MAIN_PYTHON"], "-m", "support.replies", folder]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True)
    return pickle.loads((folder / "results.pickle").read_bytes())


@pytest.fixture(scope="module")
def actual(folder, expected):
    return replies.results(folder)


def test_this_is_the_newest_environment():
    assert Version(version("torch")).release >= (2, 14)
    assert Version(version("transformers")).major == 5


@pytest.mark.parametrize("case", [*REQUESTS, *replies.MEDIA, *replies.CHECKPOINTS])
def test_the_outputs_equal_the_main_environments(actual, expected, case):
    assert expected[case]["text"] or expected[case]["calls"]
    assert actual[case].keys() == expected[case].keys()
    for name, wanted in expected[case].items():
        if isinstance(wanted, np.ndarray):
            limit = ROUNDING * np.abs(wanted).max()
            assert limit > 0, name
            np.testing.assert_allclose(actual[case][name], wanted, 0, limit, err_msg=name, strict=True)
        else:
            assert actual[case][name] == wanted, name


def test_both_versions_write_the_same_standin(folder, expected):
    ours, theirs = (stored_tensors(folder / side / "standin") for side in ("newest", "main"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert expected["newest/standin"]["codes"] == expected["main/standin"]["codes"]


def test_text_is_split_as_the_checkpoints_tokenizer_says_and_not_as_qwens_does(tmp_path):
    write_standin(tmp_path)
    saved, text = Tokenizer.from_file(str(tmp_path / "tokenizer.json")), "You are a helpful assistant"
    as_qwen = saved.encode(text).ids
    saved.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split("l", "isolated"), saved.pre_tokenizer]
    )
    saved.save(str(tmp_path / "tokenizer.json"))
    assert load_tokenizer(tmp_path).encode(text) == saved.encode(text).ids != as_qwen
