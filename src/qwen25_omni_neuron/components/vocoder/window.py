"""A stretch of a signal that lies in two tensors."""

import torch
from torch import Tensor


class Window:
    """A few rows kept from earlier, then the fresh ones. Joining them would copy the whole signal."""

    def __init__(self, kept: Tensor, fresh: Tensor) -> None:
        self.kept, self.fresh = kept, fresh
        self._seam = kept.shape[0]
        self._length = self._seam + fresh.shape[0]

    def __len__(self) -> int:
        return self._length

    def joined(self) -> Tensor:
        return torch.cat([self.kept, self.fresh]) if self._seam else self.fresh

    def copy_from(self, row: int) -> Tensor:
        if row >= self._seam:
            return self.fresh[row - self._seam :].clone()
        return torch.cat([self.kept[row:], self.fresh])

    def add_to(self, total: Tensor) -> None:
        """Adds as many of the first rows as `total` has."""
        early, late = total.tensor_split([self._seam])
        early += self.kept[: len(early)]
        late += self.fresh[: len(late)]
