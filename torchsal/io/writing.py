"""Write files whole or not at all, and over nothing but an earlier one of their kind."""

import contextlib
import errno
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

from torchsal.errors import FileError, reason, require
from torchsal.io.finding import exists
from torchsal.io.stamps import kind_of

Guard = Callable[[Path], None]
"""Given a file that is about to be replaced, it raises a `FileError` if the file must stay."""

NOTES = ".torchsal"
"""The hidden folder, within one of outputs, for what torchsal notes about them."""
_PARTIAL, _PARTIAL_FOLDER = ".torchsal-part", ".torchsal-parts"
_NO_MORE_WRITES = errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG


def only_over(kind: str, overwrite: bool = False) -> Guard:
    """Allow replacing only what torchsal wrote as this kind of output, or an empty file."""

    def guard(path: Path) -> None:
        if not overwrite and kind_of(path) not in (kind, "empty file"):
            article = "an" if kind[0] in "aeiou" else "a"
            raise FileError(f"{path} exists and is not {article} {kind} by torchsal: --overwrite replaces it")

    return guard


@contextlib.contextmanager
def new_file(path: Path, guard: Guard, durable: bool = False) -> Iterator[IO[bytes]]:
    """Give a hidden file to fill, which takes the place of `path` only if all goes well and the guard agrees.

    A durable one reaches the disk first, so that a power cut cannot leave a part of it.
    """
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with _partial_in(path.parent) as (partial, file):
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
            if sys.platform == "win32":  # it renames no open file
                file.close()
            try:
                # Unlike a rename, this fails if the name is taken, even by another run a moment ago.
                os.link(partial, path)
            except OSError:
                if os.path.lexists(path):
                    guard(path)
                partial.replace(path)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn any failure of the system into a `FileError` that names the file and the cause."""
    try:
        yield
    except FileError:
        raise
    except OSError as error:
        raise FileError(f"cannot write {path}: {reason(error)}") from error


@contextlib.contextmanager
def hidden_folder(parent: Path) -> Iterator[Path]:
    """Give a folder to build in, which goes afterwards. If this process is killed, `clear_partials` removes it."""
    parent.mkdir(parents=True, exist_ok=True)
    with _partial_in(parent) as (partial, _):
        try:
            (folder := partial.with_suffix(_PARTIAL_FOLDER)).mkdir()
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def write_file(path: Path, content: bytes, guard: Guard) -> None:
    """Write a file, and any folders above it, so that it never exists in part."""
    with new_file(path, guard) as file:
        file.write(content)


@contextlib.contextmanager
def locked(path: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Hold a lock file against other processes and threads. The system frees it if this process dies."""
    import filelock  # slow to import, and most runs lock nothing

    lock = filelock.FileLock(path)
    with writing(path):
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            on_wait()
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


def is_disk_full(error: Exception) -> bool:
    """Say whether a failed write means that all further ones will fail too."""
    return getattr(error.__cause__, "errno", None) in _NO_MORE_WRITES


def clear_partials(folder: Path) -> None:
    """Remove the hidden files that a killed run left in a folder, but not those that a live one is writing."""
    for partial in folder.glob(f".*{_PARTIAL}"):
        with contextlib.suppress(OSError), partial.open("r+b") as file:
            _lock(file)
            if sys.platform == "win32":
                file.close()
            shutil.rmtree(partial.with_suffix(_PARTIAL_FOLDER), ignore_errors=True)
            partial.unlink()


def check_output_file(path: Path, suffixes: Sequence[str], guard: Guard, inputs: Iterable[str | Path] = ()) -> None:
    """Fail now if a result could not go to this file, or would replace an input or a file that must stay."""
    require(path.suffix.lower() in suffixes, f"{path} must end in {' or '.join(filter(None, suffixes))}")
    # Until its folder exists, the system calls even an impossible name merely missing.
    check_writable(path.parent)
    if exists(path, "write"):
        require(path.is_file(), f"{path} is not a regular file: give a file's name")
        require(
            not any(os.path.exists(i) and path.samefile(i) for i in inputs), f"{path} is an input: choose another name"
        )
        guard(path)
    clear_partials(path.parent)


def check_writable(folder: Path) -> None:
    """Make a folder, and fail now if the results of long work could not be written there."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cause = "it is a file, not a folder" if isinstance(error, FileExistsError) else reason(error)
        raise FileError(f"cannot write to {folder}: {cause}") from None


@contextlib.contextmanager
def _partial_in(folder: Path) -> Iterator[tuple[Path, IO[bytes]]]:
    while True:
        partial = folder / f".{secrets.token_hex(8)}{_PARTIAL}"
        try:
            with partial.open("xb") as file:
                try:
                    _lock(file)
                except BlockingIOError:
                    continue
                except OSError:  # where nothing can be locked, nothing is cleared either
                    pass
                # Another run may have cleared it in the moment before the lock.
                if partial.exists():
                    yield partial, file
                    return
        finally:
            partial.unlink(missing_ok=True)


def _lock(file: IO[bytes]) -> None:
    """Hold a file until it is closed or its process dies. Windows does so for any open file."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
