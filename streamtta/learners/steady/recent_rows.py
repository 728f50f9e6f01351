"""This module holds a table that remembers a few numbers about each of the latest samples."""

import torch
from torch import Tensor

from streamtta.learners.parts.state import Stateful
from streamtta.learners.steady.finite import zero_non_finite


class RecentRows(Stateful):
    """This table has a fixed number of rows, and a new row overwrites the oldest one.

    Args:
        length: The number of rows.
        **columns: A row of zeros for each column, which gives its shape, type and device.
    """

    arrivals: Tensor
    """This is the number of rows that were added before each row, or -1 for an empty row."""

    def __init__(self, length: int, **columns: Tensor) -> None:
        super().__init__()
        for name, row in columns.items():
            self.register_buffer(name, row.new_zeros(length, *row.shape))
        self.register_buffer("arrivals", torch.full((length,), -1, device=row.device))
        self.added = 0

    def __len__(self) -> int:
        return len(self.arrivals)

    def __getitem__(self, column: str) -> Tensor:
        return self.get_buffer(column)

    @property
    def filled(self) -> Tensor:
        """Return whether each row holds a sample."""
        return self.arrivals >= 0

    def followed_by(self, column: str, rows: Tensor) -> Tensor:
        """Return a column with some more rows at its end, without storing them."""
        return torch.cat([self[column], rows])

    def weighted_sum(self, column: str, rows: Tensor, weights: Tensor) -> Tensor:
        """Return weighted sums over a column and some more rows, without copying the column.

        A value in `rows` that is not finite counts as 0.
        """
        of_stored, of_rows = weights.split([len(self), len(rows)], 1)
        return of_stored @ self[column] + of_rows @ zero_non_finite(rows)

    def next_arrivals(self, count: int) -> Tensor:
        """Return the `arrivals` that the next rows will get."""
        return torch.arange(self.added, self.added + count, device=self.arrivals.device)

    def ages(self, count: int) -> Tensor:
        """Return the age of every row, as seen from each of the next `count` rows.

        The columns are the stored rows, followed by the next ones. A later row has a negative age.
        """
        arrivals = self.next_arrivals(count)
        return arrivals[:, None] - self.followed_by("arrivals", arrivals)

    def add(self, **columns: Tensor) -> None:
        """Store some rows, given their values in every column."""
        count, length = len(next(iter(columns.values()))), len(self)
        arrivals = self.next_arrivals(count)
        slots = arrivals[-length:] % length
        for name, rows in (columns | {"arrivals": arrivals}).items():
            self[name][slots] = rows[-length:]
        self.added += count
