"""A pytest plugin that lets the reference read videos under PyAV 19.

Qwen's utilities call torchvision 0.24, which gives `av.open` an option that PyAV 19 refuses.
"""

from importlib.util import find_spec
from types import SimpleNamespace

import av
import pytest


@pytest.fixture(scope="session", autouse=True)
def torchvision_reads_videos():
    if find_spec("qwen_omni_utils") is None:
        yield
        return
    # Only torchvision's view of PyAV changes, so this cannot hide the same mistake in our code.
    patched = SimpleNamespace(**vars(av) | {"open": lambda file, metadata_errors: av.open(file)})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torchvision.io.video.av", patched)
        yield
