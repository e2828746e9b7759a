"""Read the text files that users write, and find the paths that those name."""

import os
import posixpath
import sys
import unicodedata
from pathlib import Path, PurePath

from torchsal.errors import FileError
from torchsal.io.decoding import reading

# What Notepad, PowerShell and other editors write, the likeliest first. A few names are too little to guess from.
_ENCODINGS = {"utf_8": 0, "cp1252": 1, "utf_16": 2, "utf_16_le": 2, "utf_16_be": 2, "utf_32": 2}


def read_lines(path: str | os.PathLike[str]) -> list[str]:
    """Give a text file's lines, without the space around them."""
    from charset_normalizer import from_bytes

    with reading(path):
        readings = from_bytes(Path(path).read_bytes(), cp_isolation=list(_ENCODINGS), threshold=100)
    text = min((r for r in readings if "\0" not in str(r)), key=lambda r: _ENCODINGS.get(r.encoding, 0), default=None)
    if text is None:
        raise FileError(f"cannot read {path}: it is not text. Save it as UTF-8")
    # Joined files have byte order marks within them. `splitlines` would also split at characters that names may hold.
    return [
        line.strip() for line in str(text).replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").split("\n")
    ]


def name_key(name: str | os.PathLike[str]) -> str:
    """Give one spelling for a name, whichever slashes, `./` and form of accents it was written with."""
    return unicodedata.normalize("NFC", posixpath.normpath(os.fspath(name).replace("\\", "/")))


def find_listed(line: str, listing: str) -> str:
    """Find a path that a file names: beside that file, or from the current folder."""
    spellings = line, line.replace("\\", "/")
    places = [p for s in spellings for p in (os.path.join(os.path.dirname(listing), s), os.path.expanduser(s))]
    return next(filter(os.path.lexists, map(_as_stored, places)), line)


def _as_stored(path: str) -> str:
    """Spell each part of a path as its folder does. macOS decomposes accents, and old archives are not in UTF-8."""
    if path.isascii():
        return path
    found = ""
    for part in PurePath(path).parts:
        forms = part, unicodedata.normalize("NFC", part), unicodedata.normalize("NFD", part)
        names = (form.encode(encoding, "replace") for encoding in ("utf-8", "cp1252") for form in forms)
        candidates = (
            os.path.join(found, name.decode(sys.getfilesystemencoding(), "surrogateescape")) for name in names
        )
        found = next(filter(os.path.lexists, candidates), os.path.join(found, part))
    return found
