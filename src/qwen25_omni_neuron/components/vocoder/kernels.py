"""The vocoder's arithmetic, on float32 signals laid out as [time, channels]."""

import torch
from torch import Tensor
from torch.nn import functional

_NO_PADDING = [0, 0]
_STRIDE = [1, 1]
# oneDNN picks a weight layout from the output's length, and repacks on every call that wants another.
# On AVX2, lengths that are multiples of four share one layout, so the rest are rounded up.
_ROW_MULTIPLE = 4
_USUAL_ROWS = 256


class Window:
    """A few rows kept from earlier, then the fresh ones. Joining them would copy the whole signal."""

    def __init__(self, kept: Tensor, fresh: Tensor) -> None:
        self.kept, self.fresh = kept, fresh
        self._seam = kept.shape[0]
        self._length = self._seam + fresh.shape[0]

    def __len__(self) -> int:
        return self._length

    def joined(self) -> Tensor:
        """All the rows as one tensor."""
        return torch.cat([self.kept, self.fresh]) if self._seam else self.fresh

    def copy_from(self, row: int) -> Tensor:
        """A copy of the rows from `row` on."""
        if row >= self._seam:
            return self.fresh[row - self._seam :].clone()
        return torch.cat([self.kept[row:], self.fresh])

    def add_to(self, total: Tensor) -> None:
        """Adds as many of the first rows as `total` has."""
        early, late = total.tensor_split([self._seam])
        early += self.kept[: len(early)]
        late += self.fresh[: len(late)]


class Filter:
    """A convolution in its weight's dtype. Its result is `span` rows shorter than its input."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None = None, dilation: int = 1, groups: int = 1
    ) -> None:
        self.outputs, inputs, taps = weight.shape
        self.span = (taps - 1) * dilation
        self._dtype = weight.dtype
        self._bias = bias
        self._row_multiple = _ROW_MULTIPLE if groups == 1 else 1
        self._geometry = (_NO_PADDING, _STRIDE, [1, dilation], groups)
        self._weight = weight.unsqueeze(2).contiguous(memory_format=torch.channels_last)
        # In bfloat16, short inputs want another layout, and oneDNN is over 100 times slower to repack a
        # packed weight than to pack a plain one. So there, each call packs its own.
        if weight.is_cpu and weight.dtype == torch.float32 and _has_onednn():
            size = [1, inputs * groups, 1, _USUAL_ROWS + self.span]
            self._weight = torch.ops.mkldnn._reorder_convolution_weight(self._weight, *self._geometry, size)

    def __call__(self, window: Window) -> Tensor:
        return self.convolve(window.joined())

    def convolve(self, rows: Tensor) -> Tensor:
        """Filters [time, channels] rows, without padding."""
        length = len(rows) - self.span
        if spare := -length % self._row_multiple:
            rows = functional.pad(rows, (0, 0, 0, spare))
        # [time, channels] is already a channels-last image of height one, so nothing is transposed.
        image = rows.to(self._dtype)[None, None].permute(0, 3, 1, 2)
        if self._weight.is_mkldnn:
            image = torch.ops.mkldnn._convolution_pointwise(
                image, self._weight, self._bias, *self._geometry, "none", [], ""
            )
        else:
            padding, stride, dilation, groups = self._geometry
            image = functional.conv2d(image, self._weight, self._bias, stride, padding, dilation, groups)
        return image[0, :, 0, :length].T.float().contiguous()


class FilteredSnake:
    """Snake at twice the rate, between two low-pass filters. The odd and even samples stay apart.

    Row `i` of the two phases holds samples `2i - 5` and `2i - 4` of the doubled signal.
    """

    reach = 5

    def __init__(self, up: Tensor, depth: Tensor, down: Tensor) -> None:
        self.channels = len(depth)
        self._up = [Filter(phase, groups=self.channels) for phase in up]
        self._depth = depth
        self._down = [Filter(phase, groups=self.channels) for phase in down]

    def __call__(self, window: Window, position: int, last: bool) -> Tensor:
        """Output rows from `position` on. `window` has `reach` more on each side."""
        rows = window.joined()
        odd, even = (self._snake(up.convolve(rows)) for up in self._up)
        # The doubled signal is itself padded with its first and last samples.
        first = self.reach // 2 - position
        if first >= 0:
            odd[: first + 1] = even[first]
            even[:first] = even[first]
        if last:
            even[-3:] = odd[-3]
            odd[-2:] = odd[-3]
        return self._down[0].convolve(odd).add_(self._down[1].convolve(even))

    def _snake(self, phase: Tensor) -> Tensor:
        sine = phase.sin()
        return phase.addcmul_(sine.mul_(sine), self._depth)


def _has_onednn() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)
