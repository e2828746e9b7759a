"""The record, inside each output, of what made it. It holds digests only: no name, path or time."""

import ast
import contextlib
import functools
import hashlib
import json
import os
import re
import struct
import zlib
from pathlib import Path
from typing import IO, Any, NamedTuple

from torchsal.io.finding import signature

KEY = "torchsal"
FORMAT_VERSION = 2
PACKAGE = Path(__file__).parent.parent
CSV_START = "maps,image,precision,recall,f_measure,"

_SEARCHED = 4096
# Plain words, so that every container's text field holds them unescaped.
_STAMP = re.compile(rb"torchsal-stamp/(\d+) ([a-z-]+) (\w+) (\w+) (\w+) (\w+) (\w+)")
_PNG_START = b"\x89PNG\r\n\x1a\n"
_JPEG_START = b"\xff\xd8"
_ENDS = {_PNG_START[:2]: b"IEND\xaeB`\x82", _JPEG_START: b"\xff\xd9", b'{"': b"}\n"}


class Stamp(NamedTuple):
    """What made an output. Each field but the first is a digest, or "0"."""

    kind: str
    recipe: str = "0"
    """Of the code, the method, its options and weights, and the hints."""
    content: str = "0"
    """The source's SHA-256."""
    place: str = "0"
    """Of the source's path, which tells an edited photo from another one."""
    state: str = "0"
    """Of its size and times, which spares reading an untouched source again."""
    via: str = "0"
    """Of the input that brought it."""

    def __str__(self) -> str:
        return f"torchsal-stamp/{FORMAT_VERSION} {' '.join(self)}"


def digest(*parts: object, length: int = 16) -> str:
    """Name anything by its JSON."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:length]


@functools.cache
def code_digest(*parts: str) -> str:
    """Name the code in some of the package's folders and files. Comments, docstrings and layout do not count."""
    paths = (path for part in parts for path in [PACKAGE / part, *sorted((PACKAGE / part).rglob("*.py"))])
    sources = [path.read_bytes() for path in paths if path.suffix == ".py"]
    # Parsing takes as long as a photo does, so its result is kept beside Python's own.
    kept = PACKAGE / "__pycache__" / f"{digest(parts)}.digest"
    text = hashlib.sha256(b"\0".join(sources)).hexdigest()
    with contextlib.suppress(OSError, ValueError):
        if re.fullmatch(f"{text} [0-9a-f]{{64}}", known := kept.read_text()):
            return known.split()[1]
    trees = (ast.dump(_WithoutDocstrings().visit(ast.parse(source))) for source in sources)
    code = hashlib.sha256("".join(trees).encode()).hexdigest()
    with contextlib.suppress(OSError):
        kept.write_text(f"{text} {code}")
    return code


class _WithoutDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node


def place_of(path: str) -> str:
    """Name a path by few enough bits that it cannot be searched for."""
    # A link is a photo of its own, but a linked folder is the same place.
    return digest(os.path.realpath(os.path.dirname(path)), os.path.basename(path), length=10)


def state_of(path: str) -> str:
    """Name a file's size and times."""
    return digest(place_of(path), signature(path), os.stat(path).st_ino)


def content_of(path: str | os.PathLike[str]) -> str:
    """Give a file's SHA-256."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def was_made_from(stamp: Stamp, path: str) -> bool:
    """Say whether a file still holds what an output was made from."""
    return stamp.state == state_of(path) or stamp.content == content_of(path)


def read_stamp(path: str | os.PathLike[str]) -> Stamp | None:
    """Give a file's stamp, or None if torchsal did not write the file."""
    if not os.path.isfile(path):
        return None
    try:
        with open(path, "rb") as file:
            return stamp_in(file)
    except OSError:
        return None


def stamp_in(file: IO[bytes]) -> Stamp | None:
    """Do as `read_stamp` for an open file."""
    try:
        return parse_stamp((_png_field if file.read(len(_PNG_START)) == _PNG_START else _search)(file)[1])
    except ValueError, KeyError, TypeError, struct.error:
        return None


def restamp(path: Path, stamp: Stamp) -> None:
    """Replace an output's stamp by one as long, in place, and keep its time. A read-only output stays as it is."""
    with contextlib.suppress(OSError):
        status, text = path.stat(), str(stamp).encode()
        with path.open("r+b") as file:
            is_png = file.read(len(_PNG_START)) == _PNG_START
            offset, old = _png_field(file) if is_png else _search(file)
            if len(old) == len(text):
                file.seek(offset)
                file.write(text + struct.pack(">I", zlib.crc32(f"tEXt{KEY}\0".encode() + text)) * is_png)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def is_whole(path: Path) -> bool:
    """Say whether an output has its end, which a power cut can lose after the rename."""
    with path.open("rb") as file:
        start, size = file.read(8), file.seek(0, os.SEEK_END)
        if start.startswith(b"RIFF"):
            return size == 8 + int.from_bytes(start[4:], "little")
        end = _ENDS.get(start[:2], bytes(1024))
        file.seek(max(size - len(end), 0))
        return file.read() == end


def kind_of(path: Path) -> str | None:
    """Name the kind of output that a file is. Tables and priors, which have no room for a stamp, show by their form."""
    if stamp := read_stamp(path):
        return stamp.kind
    if not path.is_file():
        return None
    with path.open("rb") as file:
        start = file.read(_SEARCHED)
        if not start:
            return "empty file"
        if start.startswith(CSV_START.encode()):
            return "table"
        if start[8:].startswith(b'{"__metadata__"') and b'"format":"torchsal-prior"' in start:
            return "prior"
        file.seek(0)
        with contextlib.suppress(ValueError, TypeError):
            if start.startswith(b'{"path": ') and all(list(json.loads(line)) == ["path", "error"] for line in file):
                return "report"
    return None


def parse_stamp(text: bytes) -> Stamp | None:
    """Read a stamp of any format."""
    if match := _STAMP.fullmatch(text):
        return Stamp(*(field.decode() for field in match.groups()[1:]))
    # Format 1 was JSON, and its outputs hold their source's name. With no recipe, they are made again.
    old = json.loads(text)
    return Stamp(str(old["recipe"]["output"]), content=str(old["input"]["sha256"]))


def _png_field(file: Any) -> tuple[int, bytes]:
    """Find our text chunk, which comes before the pixels."""
    key = f"{KEY}\0".encode()
    while (header := struct.unpack(">I4s", file.read(8)))[1] != b"IDAT":
        start = file.tell()
        if header[1] == b"tEXt" and file.read(len(key)) == key:
            return file.tell(), file.read(min(header[0] - len(key), 16 * _SEARCHED))
        file.seek(start + header[0] + 4)
    return 0, b""


def _search(file: Any) -> tuple[int, bytes]:
    """Find a stamp near either end of a file."""
    for offset in 0, max(file.seek(0, os.SEEK_END) - _SEARCHED, 0):
        file.seek(offset)
        if match := _STAMP.search(part := file.read(_SEARCHED)):
            return offset + match.start(), match.group()
        # Every photo of a folder comes through here, and a JPEG's stamp is at its start.
        if part.startswith(_JPEG_START):
            break
    return 0, b""
