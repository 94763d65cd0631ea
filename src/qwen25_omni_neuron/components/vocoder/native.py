"""The kernels of native.c, which do the work of those in kernels.py faster."""

from ctypes import CDLL, Structure, byref, c_long, c_void_p
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from qwen25_omni_neuron.backends.cpu.compiler import build_library
from qwen25_omni_neuron.components.vocoder.kernels import FilteredSnake, Window
from qwen25_omni_neuron.components.vocoder.winograd import transforms


def native_library() -> CDLL | None:
    """The built C kernels, or None where they cannot be built."""
    return build_library(Path(__file__).with_suffix(".c"), "Speech", "-O2")


class _Signal(Structure):
    _fields_ = (("data", c_void_p), ("rows", c_long))


class _Window(Structure):
    _fields_ = (("kept", _Signal), ("fresh", _Signal))


class _Filter(Structure):
    _fields_ = (
        *((name, c_long) for name in ("inputs", "outputs", "dilation", "tile_in", "tile_out", "products")),
        *((name, c_void_p) for name in ("encode", "weight", "decode", "bias")),
    )


class _Snake(Structure):
    _fields_ = (("channels", c_long), *((name, c_void_p) for name in ("up", "depth", "down")))


class NativeFilter:
    """A float32 `Filter` that works on tiles of `points` rows."""

    def __init__(self, library: CDLL, weight: Tensor, bias: Tensor, dilation: int, points: int) -> None:
        self.outputs, self._inputs, taps = weight.shape
        self.span = (taps - 1) * dilation
        self._library = library
        encode, spread, decode = transforms(points, taps)
        panel = c_long.in_dll(library, "panel_width").value
        spare = -self.outputs % panel
        panels = functional.pad(weight, (0, 0, 0, 0, 0, spare)).unflatten(0, (-1, panel))
        packed = spread @ panels.permute(3, 0, 2, 1).reshape(taps, -1)
        self._tensors = (encode, packed, decode, functional.pad(bias, (0, spare)))
        sizes = (self._inputs, self.outputs, dilation, points, *decode.shape)
        self._filter = byref(_Filter(*sizes, *map(_address, self._tensors)))

    def __call__(self, window: Window) -> Tensor:
        threads = c_long(torch.get_num_threads())
        result = window.fresh.new_empty(len(window) - self.span, self.outputs)
        scratch = result.new_empty(self._library.scratch_size(self._filter, c_long(len(result)), threads))
        signals = _window(window, self._inputs), _signal(result, self.outputs)
        self._library.convolve(self._filter, *signals, _address(scratch), threads)
        return result


class NativeSnake:
    """`FilteredSnake` in one pass over the signal."""

    reach = FilteredSnake.reach

    def __init__(self, library: CDLL, up: Tensor, depth: Tensor, down: Tensor) -> None:
        self.channels = len(depth)
        self._library = library
        up, down = (phases[:, :, 0].mT.contiguous() for phases in (up, down))
        self._tensors = (up, depth, down)
        self._snake = byref(_Snake(self.channels, *map(_address, self._tensors)))

    def __call__(self, window: Window, position: int, last: bool) -> Tensor:
        result = window.fresh.new_empty(len(window) - 2 * self.reach, self.channels)
        signals = _window(window, self.channels), _signal(result, self.channels)
        self._library.filtered_snake(
            self._snake, *signals, *map(c_long, (position, last, torch.get_num_threads()))
        )
        return result


def _window(window: Window, channels: int) -> _Window:
    return _Window(_signal(window.kept, channels), _signal(window.fresh, channels))


def _signal(rows: Tensor, channels: int) -> _Signal:
    if rows.shape[1:] != (channels,):
        raise ValueError(f"Expected rows of {channels} channels, not {list(rows.shape)}.")
    return _Signal(_address(rows), rows.shape[0])


def _address(tensor: Tensor) -> c_void_p:
    """A pointer to the tensor's data. The caller keeps `tensor` alive for as long as C may use it."""
    if not (tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous()):
        raise ValueError("The C kernels take only contiguous float32 tensors on the CPU.")
    return c_void_p(tensor.data_ptr())
