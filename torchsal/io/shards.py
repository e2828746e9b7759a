"""Read and write tar shards as WebDataset names them, as streams."""

import contextlib
import io
import posixpath
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torchsal.errors import FileError
from torchsal.io.decoding import Encoded, reading
from torchsal.io.stamps import Stamp
from torchsal.io.writing import Guard, new_file

SUFFIXES = ".tar", ".tar.gz", ".tgz", ".tar.zst", ".tzst"
MOST_MEMBER_BYTES = 2**30


def is_shard(path: str) -> bool:
    """Say whether a name ends as a shard's does."""
    return path.lower().endswith(SUFFIXES)


def shard_stem(name: str) -> str:
    """Take a shard's suffix off its name."""
    return next(name[: -len(suffix)] for suffix in SUFFIXES if name.lower().endswith(suffix))


def key_of(member: str) -> str:
    """Give a member's sample: its name up to the first dot after the last slash."""
    folder, slash, name = member.rpartition("/")
    return folder + slash + name.partition(".")[0]


def read_members(path: str, wanted: Callable[[str], bool]) -> Iterator[Encoded | tuple[str, FileError]]:
    """Yield each wanted member, or its name and why it is refused. A damaged or cut shard raises."""
    with reading(path), tarfile.open(path, stream=True, tarinfo=_StrictInfo) as shard:  # type: ignore[call-overload]
        while (member := shard.next()) is not None:
            name = member.name
            if member.isdir() or posixpath.basename(name).startswith(".") or not wanted(name):
                continue
            if fault := _fault(member):
                yield name, FileError(f"cannot read {name} in {path}: {fault}")
            else:
                content: Any = shard.extractfile(member)
                yield Encoded(name, content.read())


@contextlib.contextmanager
def new_shard(path: Path, stamp: Stamp, guard: Guard) -> Iterator[Callable[[str, bytes], None]]:
    """Give a function that adds a member. The shard appears only once all have been added."""
    headers = {"comment": str(stamp)}
    with new_file(path, guard) as file, tarfile.open(fileobj=file, mode="w", pax_headers=headers) as shard:

        def add(name: str, content: bytes) -> None:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            shard.addfile(member, io.BytesIO(content))
            shard.members.clear()  # type: ignore[attr-defined]

        yield add


def _fault(member: tarfile.TarInfo) -> str | None:
    if not member.isreg() or member.issparse():
        return "it is not a regular file"
    if member.size > MOST_MEMBER_BYTES:
        return f"it is over the limit of {MOST_MEMBER_BYTES // 2**20} MiB"
    # Names never become paths here, but they would where someone unpacks the output.
    if member.name.startswith("/") or ".." in member.name.replace("\\", "/").split("/"):
        return "its name leads out of the shard"
    return None


class _StrictInfo(tarfile.TarInfo):
    """`tarfile` takes a cut or damaged header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, tarfile_: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(tarfile_)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError("the shard is truncated or damaged") from None
