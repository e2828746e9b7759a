"""Divide work among the processes that torchrun started, and gather their results."""

import contextlib
import datetime
import itertools
import json
import os
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch.distributed import DistError
from torch.distributed.rendezvous import rendezvous

_PATIENCE = datetime.timedelta(days=20)
# The store refuses a value of over 8 MB.
_PIECE = 4_000_000


def own_share[T](items: Iterable[T]) -> Iterator[T]:
    """Take this process's part of what every process holds in the same order."""
    first, step = (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if _launched() else (0, 1)
    return itertools.islice(items, first, None, step)


def gather(result: Any) -> list[Any]:
    """Give the first process every process's JSON result, once all have one. The others get none.

    torchrun ends all processes once one fails, so only the first may exit with an error, and only after this. The
    others wait for it here, since a machine whose processes have all ended waits only five minutes for the rest.
    Its own store carries the results: gloo cannot connect where a host's name resolves to loopback.
    """
    if not _launched():
        return [result]
    store, rank, count = next(rendezvous("env://", timeout=_PATIENCE))
    prefix = f"torchsal/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    packed = zlib.compress(json.dumps(result).encode())
    starts = range(0, len(packed), _PIECE)
    for piece, start in enumerate(starts):
        store.set(f"{prefix}/{rank}/{piece}", packed[start : start + _PIECE])
    store.set(f"{prefix}/{rank}", str(len(starts)))

    def result_of(other: int) -> Any:
        pieces = range(int(store.get(f"{prefix}/{other}")))
        return json.loads(zlib.decompress(b"".join(store.get(f"{prefix}/{other}/{piece}") for piece in pieces)))

    if rank == 0:
        results = [result_of(other) for other in range(count)]
        store.set(f"{prefix}/gathered", "")
        # Setting does not wait for the store, and this process may be about to exit.
        store.get(f"{prefix}/gathered")
        return results
    # The store may end with the first process, which then has all the results.
    with contextlib.suppress(DistError):
        store.get(f"{prefix}/gathered")
    return []


def _launched() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ
