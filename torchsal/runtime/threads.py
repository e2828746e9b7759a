"""Spread work over threads. Pillow, NumPy and torch release the GIL, and threads need no pickling and die with us."""

import contextlib
import ctypes
import math
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

import torch

from torchsal.errors import require

MOST_BYTES = 400_000_000
"""What one queue may hold."""
_MOST_BY_DEFAULT = 16
_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = ("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")


def usable_cores() -> int:
    """Count this process's share of the cores that the machine, or its container's quota, allows."""
    cores = os.process_cpu_count() or 1
    for names in _QUOTA_FILES:
        # With no limit, the quota reads "max" or -1.
        with contextlib.suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in (_CGROUP / name).read_text().split())
            cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), 1)


def release_freed_memory() -> None:
    """Give freed pages back to the system. glibc keeps them for each thread, so they would grow with the workers."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


class Workers:
    """A pool of threads, each of which runs torch on one core.

    Args:
        count: By default, one for each usable core, up to 16.
    """

    def __init__(self, count: int | None = None) -> None:
        require(count is None or count > 0, f"the number of workers must be positive, not {count}")
        self.count = count or min(usable_cores(), _MOST_BY_DEFAULT)
        self._pool = ThreadPoolExecutor(self.count, thread_name_prefix="torchsal")

    def __enter__(self) -> Self:
        own, everyone = torch.get_num_threads(), threading.Barrier(self.count)

        def take_one_core(_: int) -> None:
            # Asking first keeps torch from setting this thread up again later.
            torch.get_num_threads()
            torch.set_num_threads(1)
            everyone.wait()

        try:
            list(self._pool.map(take_one_core, range(self.count)))
        finally:
            everyone.abort()
            # The count is each thread's own, but the last one set is also what new threads start with.
            torch.set_num_threads(own)
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def map[T, R](
        self, function: Callable[[T], R], items: Iterable[T], ahead: int = 0, weigh: Callable[[T], int] = lambda _: 0
    ) -> Iterator[R]:
        """Yield a function's results in order, working a bounded way ahead.

        Args:
            function: Runs in the threads.
            items: Drawn lazily, in the caller's thread.
            ahead: How many items may be queued, if more than two for each thread.
            weigh: Gives the bytes that an item takes. The queue holds `MOST_BYTES` at most, or else one item.
        """
        queue: deque[tuple[Future[R], int]] = deque()
        held, most = 0, max(ahead, 2 * self.count)
        for item in items:
            weight = weigh(item)
            while queue and (len(queue) >= most or held + weight > MOST_BYTES):
                # Waking for each result costs more than handing it over, so wait for all that the threads can spare.
                if not queue[0][0].done() and len(queue) > 2 * self.count:
                    queue[len(queue) // 2 - self.count][0].exception()
                held -= queue[0][1]
                yield queue.popleft()[0].result()
            queue.append((self._pool.submit(function, item), weight))
            held += weight
        while queue:
            yield queue.popleft()[0].result()
