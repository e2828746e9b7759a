"""A long list that takes next to no memory, for runs over millions of files."""

import itertools
import pickle
import zlib
from collections.abc import Iterable, Iterator

_CHUNK = 2048


class Packed[T]:
    """Items that are only ever gone through in order. They stay compressed but for one chunk."""

    def __init__(self, items: Iterable[T]) -> None:
        self._chunks, self._count = [], 0
        for chunk in itertools.batched(items, _CHUNK):  # noqa: B911
            self._chunks.append(zlib.compress(pickle.dumps(chunk), 1))
            self._count += len(chunk)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[T]:
        for chunk in self._chunks:
            yield from pickle.loads(zlib.decompress(chunk))
