"""The corrections that people have made in an output folder, which every later run applies."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from torchsal.batch.hint_files import Correction, read_hints
from torchsal.inference.hints import Hints
from torchsal.io.finding import exists, identity, signature
from torchsal.io.text import name_key
from torchsal.io.writing import NOTES, locked, new_file

FILE_NAME = "corrections.jsonl"
_NONE = Correction()


class Corrections:
    """Each photo's hints and status, by its name below an output folder.

    Runs into `labels` and into `labels/cats` write the same outputs, so each also heeds the other's corrections.

    Args:
        folder: The output folder.
        subfolders: Those below it that hold outputs.
    """

    def __init__(self, folder: Path, subfolders: Iterable[str] = ()) -> None:
        self.folder = Path(os.path.realpath(folder))
        around = {path for name in {"", *subfolders} for path in (self.folder / name, *(self.folder / name).parents)}
        # A review of a folder above may start while this run goes on.
        others = (path for path in around - {self.folder} if path in self.folder.parents or os.path.isdir(path / NOTES))
        self.files = [_File(holder, self.folder) for holder in (*sorted(others), self.folder)]
        self.by_name: dict[str, Correction] = {}
        self.reload()

    def reload(self) -> bool:
        """Read what has changed on disk, and say whether anything has."""
        if changed := any([file.refresh() for file in self.files]):  # noqa: C419
            self._join()
        return changed

    def get(self, name: str) -> Correction:
        """Give what is said of a photo."""
        return self.by_name.get(name_key(name), _NONE) if self.by_name else _NONE

    def of(self, name: str) -> Hints | None:
        """Give a photo's hints."""
        return self.get(name).hints

    def below(self, prefix: str) -> dict[str, Hints]:
        """Give the hints of a shard's members."""
        start = f"{name_key(prefix)}/"
        lines = self.by_name.items()
        return {name.removeprefix(start): hints for name, (hints, _) in lines if hints and name.startswith(start)}

    def update(self, changes: Mapping[str, Correction] | Callable[[], Mapping[str, Correction]]) -> None:
        """Replace what is said of some photos, on disk. A function gives the changes once no one else can write."""
        if not changes:
            return
        *others, own = self.files
        with locked(own.lock):
            self.reload()
            given = changes() if callable(changes) else changes
            own.replace(given)
        keys = set(map(name_key, given))
        for file in (file for file in others if not keys.isdisjoint(file.lines)):
            with locked(file.lock):
                file.refresh()
                file.replace(dict.fromkeys(keys, _NONE))
        self._join()

    def _join(self) -> None:
        self.by_name = {key: line for file in self.files for key, line in file.lines.items()}


class _File:
    """One folder's file of corrections, with its lines named as another folder would name them."""

    def __init__(self, holder: Path, viewer: Path) -> None:
        self.path, self.lock, self.is_own = holder / FILE_NAME, holder / NOTES / "corrections.lock", holder == viewer
        self.holder, self.viewer = (name_key(folder).rstrip("/") + "/" for folder in (holder, viewer))
        self.state: object = None
        self.lines: dict[str, Correction] = {}
        self.texts: dict[str, str] = {}

    def refresh(self) -> bool:
        is_there = (self.is_own or os.path.isdir(self.lock.parent)) and exists(self.path)
        if (state := (identity(self.path), signature(self.path)) if is_there else None) == self.state:
            return False
        stored = read_hints(self.path) if is_there else {}
        self.lines, self.texts, self.state = {}, {}, state
        for name, line in stored.items():
            self._set(name, line)
        return True

    def replace(self, changes: Mapping[str, Correction]) -> None:
        before = self.lines.copy(), self.texts.copy()
        for name, line in changes.items():
            self._set(name if self.is_own else (self.viewer + name).removeprefix(self.holder), line)
        if self.texts == before[1]:
            return
        try:
            # Unlike a map, this cannot be made again.
            with new_file(self.path, lambda _: None, durable=True) as file:
                file.write("".join(self.texts[key] for key in sorted(self.texts)).encode())
        except BaseException:
            self.lines, self.texts = before
            raise
        self.state = identity(self.path), signature(self.path)

    def _set(self, name: str, line: Correction) -> None:
        # A photo outside the viewer's folder keeps its whole path, which no lookup uses.
        key = (self.holder + name_key(name)).removeprefix(self.viewer)
        if any(line):
            self.texts[key] = json.dumps({"photo": name} | line.as_json()) + "\n"
            if not os.path.isabs(key):
                self.lines[key] = line
        else:
            self.texts.pop(key, None)
            self.lines.pop(key, None)
