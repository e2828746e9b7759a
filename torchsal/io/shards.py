"""Read and write tar shards as WebDataset names them, as streams."""

import contextlib
import functools
import io
import posixpath
import shutil
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torchsal.errors import FileError
from torchsal.io.decoding import Encoded, reading
from torchsal.io.finding import identity, signature
from torchsal.io.stamps import Stamp
from torchsal.io.writing import Guard, new_file

SUFFIXES = ".tar", ".tar.gz", ".tgz", ".tar.zst", ".tzst"
MOST_MEMBER_BYTES = 2**30
_DAMAGED = "the shard is truncated or damaged"
_MOST_UNPACKED = 16

Extent = tuple[int, int]
"""An offset in the plain archive, and a size."""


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
    with reading(path), _open(path) as shard, contextlib.ExitStack() as later:
        seekable = functools.cache(lambda: later.enter_context(_seekable(path)))
        for member, extent in _with_extents(shard):
            name = member.name
            if member.isdir() or posixpath.basename(name).startswith(".") or not wanted(name):
                continue
            if fault := _fault(name, extent):
                yield name, FileError(f"cannot read {name} in {path}: {fault}")
                continue
            (offset, size), file = extent or (0, 0), seekable() if member.islnk() else shard.fileobj
            file.seek(offset)
            if len(content := file.read(size)) < size:
                raise tarfile.ReadError(_DAMAGED)
            yield Encoded(name, content)
        # A compressed shard's checksum lies beyond the archive's end.
        while shard.fileobj.read(2**20):
            pass


def read_member(path: str, name: str) -> bytes | None:
    """Give one member, if the shard holds it. The first call goes through the whole shard, and later ones do not."""
    with reading(path):
        state = identity(path), signature(path)
        extents, is_plain = _index(path, state)
        if (extent := extents.get(name)) is None or _fault(name, extent):
            return None
        with open(path if is_plain else _unpacked(path, state).name, "rb") as file:
            file.seek(extent[0])
            return file.read(extent[1])


@functools.lru_cache(maxsize=1024)
def _index(path: str, state: object) -> tuple[dict[str, Extent | None], bool]:
    with _open(path) as shard:
        # Of two members with one name, the first is the one that has outputs.
        extents = dict(reversed([(member.name, extent) for member, extent in _with_extents(shard)]))
        return extents, isinstance(shard.fileobj, io.BufferedReader)


@functools.lru_cache(maxsize=_MOST_UNPACKED)
def _unpacked(path: str, state: object) -> Any:
    """Give a plain copy of a compressed shard, which goes when the cache lets go of it."""
    copy = tempfile.NamedTemporaryFile()  # noqa: SIM115
    with _open(path) as shard:
        shard.fileobj.seek(0)
        shutil.copyfileobj(shard.fileobj, copy)
    copy.flush()
    return copy


def _with_extents(shard: Any) -> Iterator[tuple[tarfile.TarInfo, Extent | None]]:
    """Yield each member with where its content lies, which for a hard link is that of an earlier one."""
    extents: dict[str, Extent | None] = {}
    while (member := shard.next()) is not None:
        if member.isreg() and not member.issparse():
            extents[member.name] = member.offset_data, member.size
        else:
            extents[member.name] = extents.get(member.linkname) if member.islnk() else None
        yield member, extents[member.name]


class ShardWriter:
    """Adds members to a shard that `new_shard` opened."""

    def __init__(self, shard: tarfile.TarFile) -> None:
        self.shard, self.is_complete = shard, True

    def add(self, name: str, content: bytes) -> None:
        """Add one member."""
        member = tarfile.TarInfo(name)
        member.size = len(content)
        self.shard.addfile(member, io.BytesIO(content))
        self.shard.members.clear()  # type: ignore[attr-defined]


@contextlib.contextmanager
def new_shard(path: Path, stamp: Stamp, guard: Guard) -> Iterator[ShardWriter]:
    """Write a shard, which appears only once it is whole. An incomplete one has no recipe, so a rerun takes it up."""
    with new_file(path, guard) as file:
        with tarfile.open(fileobj=file, mode="w", pax_headers={"comment": str(stamp)}) as shard:
            yield (writer := ShardWriter(shard))
        if not writer.is_complete:
            file.seek(0)
            incomplete = stamp._replace(recipe="0" * len(stamp.recipe))
            file.write(tarfile.TarInfo.create_pax_global_header({"comment": str(incomplete)}))


def _open(path: str) -> Any:
    return tarfile.open(path, stream=True, tarinfo=_StrictInfo)  # type: ignore[call-overload]


@contextlib.contextmanager
def _seekable(path: str) -> Iterator[Any]:
    """Open the plain archive, for hard links. Seeking back in a compressed one would unpack it anew for each."""
    with _open(path) as shard, tempfile.TemporaryFile() as unpacked:
        if isinstance(shard.fileobj, io.BufferedReader):
            yield shard.fileobj
        else:
            shard.fileobj.seek(0)
            shutil.copyfileobj(shard.fileobj, unpacked)
            yield unpacked


def _fault(name: str, extent: Extent | None) -> str | None:
    if extent is None:
        return "it is not a regular file"
    if extent[1] > MOST_MEMBER_BYTES:
        return f"it is over the limit of {MOST_MEMBER_BYTES // 2**20} MiB"
    # Names never become paths here, but they would where someone unpacks the output.
    if name.startswith("/") or ".." in name.replace("\\", "/").split("/"):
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
            raise tarfile.ReadError(_DAMAGED) from None
