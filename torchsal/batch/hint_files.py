"""Read hints for many photos, as JSON Lines."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from torchsal.batch.inputs import Source, find_listed
from torchsal.errors import FileError, OnError, UsageError, reason, require
from torchsal.inference.hints import Hints
from torchsal.io.shards import is_shard, shard_stem

_FIELDS = {"photo", "clicks", "box"}


def read_hints(path: Path, sources: Sequence[Source], on_error: OnError) -> dict[str, Hints]:
    """Give the hints by each photo's name below its input. Of several lines for one photo, the last counts.

    A line names its photo in that way, or by its path. A shard's member is `<the shard's stem>/<its own name>`.
    """
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeError:
        raise FileError(f"cannot read {path}: save it as UTF-8") from None
    except OSError as error:
        raise FileError(f"cannot read {path}: {reason(error)}") from None
    names = {source.name for source in sources}
    by_path = {os.path.abspath(source.path): source.name for source in sources}
    shards = tuple(f"{shard_stem(name)}/" for name in names if is_shard(name))
    found: dict[str, Hints | None] = {}
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            photo, hints = _parse(line)
        except UsageError as error:
            raise FileError(f"{path}, line {number}: {error}") from None
        spellings = photo, photo.replace("\\", "/"), by_path.get(os.path.abspath(find_listed(photo, str(path))), "")
        if name := next((name for name in spellings if name in names or name.startswith(shards)), None):
            found[name] = hints
        else:
            on_error(photo, FileError(f"{path}, line {number}: {photo} is not among the inputs"))
    return {name: hints for name, hints in found.items() if hints is not None}


def _parse(line: str) -> tuple[str, Hints | None]:
    try:
        record = json.loads(line)
    except ValueError:
        record = None
    example = '{"photo": "cat.jpg", "clicks": [[x, y]], "box": [left, top, right, bottom]}'
    require(isinstance(record, dict) and isinstance(record.get("photo"), str), f"expected one line such as {example}")
    require(set(record) <= _FIELDS, f"unknown field {', '.join(sorted(set(record) - _FIELDS))}: expected {example}")
    return record["photo"], Hints.of(record.get("clicks"), record.get("box"))
