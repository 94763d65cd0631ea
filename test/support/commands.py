"""Does what an error tells the user to do."""

import re
import shlex

import pytest

from qwen25_omni_neuron.cli.main import main


def follow(message):
    """Runs the first `qwen25-omni compile` command in the message, which must succeed."""
    with pytest.raises(SystemExit) as ending:
        main(shlex.split(re.search(r"qwen25-omni (compile .*)", str(message))[1]))
    assert ending.value.code == 0
