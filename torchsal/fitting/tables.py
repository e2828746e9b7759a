"""Rows of arrays on disk, which a later run takes up where this one stopped."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsal.errors import FileError
from torchsal.io.writing import writing
from torchsal.runtime.progress import Reporter

Rows = dict[str, Tensor]
Fields = dict[str, tuple[str, tuple[int, ...]]]
"""Each field's NumPy type and shape."""


class Table:
    """A file of equal rows. Reading copies them, so memory does not grow with the file."""

    def __init__(self, path: Path, fields: Fields) -> None:
        self.path, self.dtype = path, np.dtype([(name, *form) for name, form in fields.items()], align=True)

    @property
    def kind(self) -> str:
        """What its rows are, as its file's name starts."""
        return self.path.name.partition("-")[0]

    def __len__(self) -> int:
        return self.path.stat().st_size // self.dtype.itemsize if self.path.exists() else 0

    def read(self, indices: Sequence[int]) -> Rows:
        """Give some rows, as one batch for each field."""
        rows = np.empty(len(indices), self.dtype)
        with self.path.open("rb", buffering=0) as file:
            for row, index in zip(rows.view(np.uint8).reshape(len(rows), -1), indices, strict=True):
                file.seek(index * self.dtype.itemsize)
                file.readinto(row.data)
        return {name: torch.from_numpy(rows[name]) for name in self.dtype.names or ()}

    def fill(self, count: int, make: Callable[[range], Iterable[Rows]], action: str, reporter: Reporter) -> Table:
        """Add the rows that are missing. `make` is given their indices, and yields them in batches."""
        missing = range(len(self), count)
        if not missing:
            return self
        if (needed := len(missing) * self.dtype.itemsize) > shutil.disk_usage(self.path.parent).free:
            raise FileError(f"{self.path.parent} needs {needed / 1e9:.1f} GB more: give --cache a folder with room")
        with writing(self.path), self.path.open("ab") as file:
            # An interrupted run may have left part of a row.
            file.truncate(missing.start * self.dtype.itemsize)
            for row in reporter.track(self._rows(make(missing)), action, len(missing)):
                file.write(row.tobytes())
        return self

    def _rows(self, batches: Iterable[Rows]) -> Iterator[Any]:
        for batch in batches:
            rows = np.zeros(len(next(iter(batch.values()))), self.dtype)
            for name, values in batch.items():
                rows[name] = values.numpy(force=True)
            yield from rows
