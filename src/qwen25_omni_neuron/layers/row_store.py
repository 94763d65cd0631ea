"""State that stays on the device between calls, and is read and written by row."""

import torch
from torch import Tensor, nn


class RowStore(nn.Module):
    """Rows that one call leaves for another. A back end may swap it for one that is written in place."""

    rows: Tensor

    def __init__(self, *shape: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.register_buffer("rows", torch.zeros(shape, dtype=dtype))

    def read(self, indexes: Tensor) -> Tensor:
        """Returns a copy of these rows. A graph must read before it writes."""
        return self.rows.index_select(0, indexes)

    def write(self, indexes: Tensor, values: Tensor) -> None:
        """Replaces these rows. Where an index repeats, any one of its values stays."""
        # Neuron's tracer recognises state as a buffer that is assigned anew, never written in place.
        self.rows = self.rows.index_put((indexes.long(),), values)
