"""The C kernels against the PyTorch ones, and how they are built."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from qwen25_omni_neuron.backends.cpu.compiler import build_library
from qwen25_omni_neuron.components.vocoder import native
from qwen25_omni_neuron.components.vocoder.kernels import Filter, FilteredSnake, Window
from qwen25_omni_neuron.components.vocoder.native import NativeFilter, NativeSnake
from qwen25_omni_neuron.components.vocoder.winograd import cheapest_points
from support.measures import snr_db

EXACT_DB = 100
needs_compiler = pytest.mark.skipif(not shutil.which("gcc"), reason="gcc is not installed")


def build():
    """Past the cache that a process keeps."""
    with mock.patch.object(native, "build_library", build_library.__wrapped__):
        return native.native_library()


@pytest.fixture(scope="module", params=[4, 8, 16])
def library(request, tmp_path_factory):
    """Each vector width has its own tiling, and gcc can build any of them for this CPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", f"gcc -DLANES={request.param}")
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        return build()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "gcc -w")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "qwen25-omni-neuron"


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def assert_same(native, plain, rows, seam, *arguments):
    window = Window(rows[:seam].clone(), rows[seam:].clone())
    with threads(1):
        result = native(window, *arguments)
        assert snr_db(result, plain(window, *arguments)) > EXACT_DB
    with threads(5):
        assert torch.equal(native(window, *arguments), result)


@needs_compiler
@settings(max_examples=40)
@given(
    outputs=st.integers(2, 60),
    inputs=st.integers(1, 60),
    taps=st.integers(2, 11),
    dilation=st.integers(1, 5),
    points=st.sampled_from(range(4, 25, 2)),
    length=st.integers(1, 700),
    seam=st.integers(0, 60),
)
@example(outputs=260, inputs=270, taps=11, dilation=3, points=24, length=190, seam=30)
def test_tiles_give_the_direct_sum(library, outputs, inputs, taps, dilation, points, length, seam):
    weight, bias = noise(outputs, inputs, min(taps, points - 1)), noise(outputs)
    native, plain = NativeFilter(library, weight, bias, dilation, points), Filter(weight, bias, dilation)
    assert_same(native, plain, noise(length + plain.span, inputs), seam)


@needs_compiler
@settings(max_examples=40)
@given(
    channels=st.integers(1, 40),
    length=st.integers(1, 8) | st.integers(1, 300),
    seam=st.integers(0, 10),
    position=st.integers(0, 4),
    last=st.booleans(),
    loudness=st.sampled_from([0.01, 1, 100]),
)
def test_one_pass_gives_the_filtered_snake(library, channels, length, seam, position, last, loudness):
    up, down = noise(2, 2, channels, 1, 6)
    parts = up, noise(channels), down
    rows = loudness * noise(length + 2 * FilteredSnake.reach, channels)
    assert_same(NativeSnake(library, *parts), FilteredSnake(*parts), rows, seam, position, last)


@needs_compiler
@pytest.mark.parametrize("rows", [noise(20, 7), noise(8, 20).T, noise(20, 8).double()])
def test_rows_that_c_would_misread_are_refused(library, rows):
    kernel = NativeFilter(library, noise(8, 8, 3), noise(8), 1, 6)
    with pytest.raises(ValueError, match=r"8 channels|contiguous float32"):
        kernel(Window(rows[:0], rows))


def test_tiles_are_used_only_where_they_save_work():
    assert [cheapest_points(768, 768, taps) for taps in (1, 3, 7, 11)] == [None, 6, 12, 16]
    assert cheapest_points(1, 24, 7) is None


@needs_compiler
def test_the_library_is_built_once_for_each_command(cache, monkeypatch):
    assert build()
    (first,) = cache.iterdir()
    built = first.stat().st_mtime_ns
    assert build()
    assert [path.stat().st_mtime_ns for path in cache.iterdir()] == [built]
    monkeypatch.setenv("CC", "gcc -g")
    assert build()
    assert len(list(cache.iterdir())) == 2


@needs_compiler
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_cut_library_is_built_again(cache, kept):
    # In other processes, since this one would reuse a library that it has loaded under that name.
    code = f"from {native.__name__} import native_library; assert native_library()"
    subprocess.run([sys.executable, "-c", code], check=True)
    (library,) = cache.iterdir()
    size = library.stat().st_size
    os.truncate(library, int(size * kept))
    subprocess.run([sys.executable, "-c", code], check=True)
    assert [path.stat().st_size for path in cache.iterdir()] == [size]


@needs_compiler
def test_an_unusable_cache_folder_is_done_without(cache, capsys):
    cache.write_text("a file in the folder's place")
    assert build()
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("command", ["no-such-compiler", "false", "'unclosed"])
def test_a_missing_or_broken_compiler_gets_one_line(cache, monkeypatch, capsys, command):
    monkeypatch.setenv("CC", command)
    assert build() is None
    (line,) = capsys.readouterr().err.splitlines()
    assert "Install gcc" in line
