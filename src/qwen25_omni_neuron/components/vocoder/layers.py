"""Layers that take a signal a piece at a time and return the rows that have become final.

A layer holds only weights. What it must remember between pieces goes in the stream's `Memory`.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from qwen25_omni_neuron.components.vocoder.kernels import Filter, FilteredSnake, Window
from qwen25_omni_neuron.components.vocoder.native import NativeFilter, NativeSnake
from qwen25_omni_neuron.components.vocoder.threads import follow_share


class Carry(NamedTuple):
    """The rows that a layer keeps for the next piece."""

    rows: Tensor
    position: int = 0  # how many rows the layer has already used up


# Entries are replaced and never written to, so a shallow copy forks a stream.
Memory = dict[object, Carry]


class Layer(Protocol):
    """One step of the vocoder, which can be fed a piece at a time."""

    def __call__(self, rows: Tensor, memory: Memory, last: bool) -> Tensor:
        """Takes the next [time, channels] rows, possibly none. `last` says that they end the signal."""

    def furthest(self, row: int) -> int:
        """The last input row that output `row` depends on."""


class _Sliding:
    """Pads a signal's two ends by `margin` rows, and carries `span` rows from each piece to the next."""

    def __init__(self, span: int, margin: int, outputs: int) -> None:
        self._span = span
        self._margin = margin
        self._outputs = outputs

    def __call__(self, rows: Tensor, memory: Memory, last: bool) -> Tensor:
        carry = memory.get(self)
        if not len(rows) and (carry is None or not last):
            return rows.new_empty(0, self._outputs)
        follow_share()
        before, position = carry or Carry(self._padding(rows[0]))
        if last:
            rows = torch.cat([rows, self._padding(rows[-1] if len(rows) else before[-1])])
        window = Window(before, rows)
        ready = max(len(window) - self._span, 0)
        memory[self] = Carry(window.copy_from(ready), position + ready)
        return self._compute(window, position, last) if ready else rows.new_empty(0, self._outputs)

    def furthest(self, row: int) -> int:
        return row + self._span - self._margin

    def _padding(self, edge: Tensor) -> Tensor:
        return edge.new_zeros(self._margin, len(edge))

    def _compute(self, window: Window, position: int, last: bool) -> Tensor:
        raise NotImplementedError


class Convolution(_Sliding):
    """A zero-padded convolution that keeps the signal's length."""

    def __init__(self, kernel: Filter | NativeFilter) -> None:
        super().__init__(kernel.span, kernel.span // 2, kernel.outputs)
        self._kernel = kernel

    def _compute(self, window: Window, position: int, last: bool) -> Tensor:
        return self._kernel(window)


class Upsampling(_Sliding):
    """A transposed convolution, less its first `crop` rows. `kernel` gives `rate` rows side by side."""

    def __init__(self, kernel: Filter | NativeFilter, rate: int, crop: int) -> None:
        super().__init__(kernel.span, kernel.span, kernel.outputs // rate)
        self._kernel = kernel
        self._rate = rate
        self._crop = crop

    def furthest(self, row: int) -> int:
        return (row + self._crop) // self._rate

    def _compute(self, window: Window, position: int, last: bool) -> Tensor:
        rows = self._kernel(window).view(-1, self._outputs)
        early = max(self._crop - position * self._rate, 0)
        late = self._span * self._rate - self._crop if last else 0
        return rows[early : len(rows) - late]


class Activation(_Sliding):
    """The Snake activation, on a signal that is padded with its edge rows."""

    def __init__(self, kernel: FilteredSnake | NativeSnake) -> None:
        super().__init__(2 * kernel.reach, kernel.reach, kernel.channels)
        self._kernel = kernel

    def _padding(self, edge: Tensor) -> Tensor:
        return edge.repeat(self._margin, 1)

    def _compute(self, window: Window, position: int, last: bool) -> Tensor:
        return self._kernel(window, position, last)


class Chain:
    """Layers in order. An empty chain passes its input on."""

    def __init__(self, *layers: Layer) -> None:
        self._layers = layers

    def __call__(self, rows: Tensor, memory: Memory, last: bool) -> Tensor:
        for layer in self._layers:
            rows = layer(rows, memory, last)
        return rows

    def furthest(self, row: int) -> int:
        for layer in reversed(self._layers):
            row = layer.furthest(row)
        return row


class Sum:
    """Adds branches of one input. The rows of a branch that runs ahead wait for the others.

    The sum is written over the last branch's rows, so that branch must make its own.
    """

    def __init__(self, *branches: Layer) -> None:
        self._branches = branches

    def __call__(self, rows: Tensor, memory: Memory, last: bool) -> Tensor:
        queues = []
        for branch in self._branches:
            fresh, waiting = branch(rows, memory, last), memory.get((self, branch))
            queues.append(Window(waiting.rows if waiting else fresh[:0], fresh))
        ready = min(map(len, queues))
        for branch, queue in zip(self._branches, queues, strict=True):
            memory[self, branch] = Carry(queue.copy_from(ready))
        total = queues.pop().joined()[:ready]
        for queue in queues:
            queue.add_to(total)
        return total

    def furthest(self, row: int) -> int:
        return max(branch.furthest(row) for branch in self._branches)
