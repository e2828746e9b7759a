"""The folder in which a fit keeps its features and its progress."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from torchsal.io.stamps import digest
from torchsal.io.writing import check_writable, clear_partials, locked
from torchsal.runtime.progress import Reporter

_SUFFIX = ".torchsal-rows"
_LOCK = ".lock"
_ABANDONED_AFTER_S = 14 * 24 * 3600


class Cache:
    """Names a fit's files by what they are made from, and remembers which it has named."""

    def __init__(self, folder: Path, key: str) -> None:
        self.folder, self.key = folder, key
        self.used: set[Path] = set()

    def path(self, name: str, source: str = "") -> Path:
        """Name a file that is made from the photos, and from some source of labels if it needs any."""
        self.used.add(path := self.folder / f"{name}-{self.key}-{digest(source)}{_SUFFIX}")
        return path


@contextlib.contextmanager
def open_cache(given: str | os.PathLike[str] | None, key: str, reporter: Reporter) -> Iterator[Cache]:
    """Hold a cache for one fit. It keeps what the last fit used, or nothing if it is not the user's own folder.

    Args:
        given: The user's folder. Without one, the same fit finds the same folder again after an interruption.
        key: Names the photos, and all that shapes their features.
        reporter: Told if another fit has to finish first.
    """
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "torchsal")
    folder = home / f"fit-{key}" if given is None else Path(given)
    for other in home.glob("fit-*") if given is None else ():
        with contextlib.suppress(OSError):
            if other != folder and all(p.stat().st_mtime < time.time() - _ABANDONED_AFTER_S for p in other.iterdir()):
                _remove(other)
    check_writable(folder)
    with locked(folder / _LOCK, lambda: reporter.say(f"waiting for another fit that uses {folder}")):
        clear_partials(folder)
        _prune(folder, keep=set(folder.glob(f"*-{key}-*")))
        yield (cache := Cache(folder, key))
        _prune(folder, keep=cache.used if given is not None else set())
        if given is None:
            _remove(folder)


def _prune(folder: Path, keep: set[Path]) -> None:
    for path in set(folder.glob(f"*{_SUFFIX}")) - keep:
        path.unlink()


def _remove(folder: Path) -> None:
    _prune(folder, keep=set())
    with contextlib.suppress(OSError):
        (folder / _LOCK).unlink(missing_ok=True)
        folder.rmdir()
