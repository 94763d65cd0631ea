import shutil

import pytest


@pytest.fixture
def copy(standin, tmp_path):
    """A stand-in that the test may change."""
    return shutil.copytree(standin, tmp_path / "checkpoint")
