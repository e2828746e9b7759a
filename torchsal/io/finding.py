"""Find image files."""

import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from torchsal.errors import FileError, OnError, raise_error, reason

_IMAGE_SUFFIX = re.compile(
    r"\.(a?png|avif|bmp|dib|gif|hei[cf]|hif|j2[ck]|jfif|jp[2efx]|jpe?g|mpo|p[bfgnp]m|pcx|qoi|sgi|tga|tiff?|webp)"
)


def has_image_suffix(path: str) -> bool:
    """Say whether a name ends as an image's does, in any case."""
    return bool(_IMAGE_SUFFIX.fullmatch(os.path.splitext(path)[1].lower()))


def is_jpeg_name(path: str) -> bool:
    """Say whether a name ends as a JPEG's does. Where a photo lies beside its mask, the JPEG is the photo."""
    return path.lower().endswith((".jpg", ".jpeg"))


def exists(path: str | os.PathLike[str], action: str = "read") -> bool:
    """Say whether a name is taken. Where that cannot be told, raise the cause, which `os.path.lexists` would hide."""
    try:
        os.lstat(path)
    except FileNotFoundError, NotADirectoryError:
        return False
    except (OSError, ValueError) as error:
        raise FileError(f"cannot {action} {path}: {reason(error)}") from None
    return True


def check_input(path: str | os.PathLike[str], kind: str) -> None:
    """Refuse a "folder", or a kind of file, that is missing, out of reach or not of that form."""
    if not exists(path):
        raise FileError(f"no such {kind}: {path}")
    try:
        mode = os.stat(path).st_mode
    except OSError as error:
        raise FileError(f"cannot follow the link {path}: {reason(error)}") from None
    if not (stat.S_ISDIR if kind == "folder" else stat.S_ISREG)(mode):
        raise FileError(f"{path} is not a {kind}")


def walk(
    folder: str | os.PathLike[str], leave_out: Path | None = None, on_error: OnError = raise_error
) -> Iterator[str]:
    """List the files below a folder as relative paths, in a fixed order.

    Links are followed, except to a folder that holds the one they lie in. Hidden names are passed over.

    Args:
        folder: Where to start.
        leave_out: A folder below it to pass over.
        on_error: Told of each folder that cannot be listed. By default that raises.
    """
    left_out = leave_out and Path(os.path.realpath(leave_out))

    def below(path: str, prefix: str, above: tuple[Path, ...]) -> Iterator[str]:
        try:
            with os.scandir(path) as entries:
                listing = sorted((entry.name, _is_folder(entry)) for entry in entries if not entry.name.startswith("."))
        except OSError as error:
            on_error(path, FileError(f"cannot list {path}: {reason(error)}"))
            return
        for name, is_folder in listing:
            if not is_folder:
                yield prefix + name
                continue
            real = Path(os.path.realpath(os.path.join(path, name)))
            if real != left_out and not any(visited.is_relative_to(real) for visited in above):
                yield from below(os.path.join(path, name), f"{prefix}{name}/", (*above, real))

    return below(os.fspath(folder), "", (Path(os.path.realpath(folder)),))


def signature(path: str | os.PathLike[str]) -> tuple[int, int, int]:
    """Give numbers that change whenever a file does."""
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def identity(path: str | os.PathLike[str]) -> tuple[int, int] | None:
    """Give numbers that are the same for one file under any name, or None if there is no such file."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link that leads to itself
        return False
