"""The corrections that people have made in an output folder, which every later run applies."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from torchsal.batch.hint_files import format_hints, read_hints
from torchsal.inference.hints import Hints
from torchsal.io.finding import exists
from torchsal.io.text import name_key
from torchsal.io.writing import NOTES, locked, new_file

FILE_NAME = "corrections.jsonl"


class Corrections:
    """Each photo's hints, by its name below an output folder.

    Runs into `labels` and into `labels/cats` write the same outputs, so each also heeds the other's corrections.

    Args:
        folder: The output folder.
        subfolders: Those below it that hold outputs.
    """

    def __init__(self, folder: Path, subfolders: Iterable[str] = ()) -> None:
        self.folder = Path(os.path.realpath(folder))
        around = {path for name in {"", *subfolders} for path in (self.folder / name, *(self.folder / name).parents)}
        self.others = sorted(path for path in around - {self.folder} if os.path.isdir(path / NOTES))
        self.reload()

    def reload(self) -> None:
        """Read what is on disk now."""
        self.hints: dict[str, Hints] = {}
        for holder in *self.others, self.folder:
            for name, hints in _read(holder).items():
                if (path := holder / name_key(name)).is_relative_to(self.folder):
                    self.hints[name_key(path.relative_to(self.folder))] = hints

    def of(self, name: str) -> Hints | None:
        """Give a photo's hints."""
        return self.hints.get(name_key(name)) if self.hints else None

    def below(self, prefix: str) -> dict[str, Hints]:
        """Give the hints of a shard's members."""
        start = f"{name_key(prefix)}/"
        return {name.removeprefix(start): hints for name, hints in self.hints.items() if name.startswith(start)}

    def update(self, changes: Mapping[str, Hints | None]) -> None:
        """Replace some photos' hints, on disk. None takes them away."""
        changed = {name_key(self.folder / name) for name in changes}
        for holder in (self.folder, *self.others) if changes else ():
            if holder != self.folder and not any(name_key(holder / name) in changed for name in _read(holder)):
                continue
            with locked(holder / NOTES / "corrections.lock"):
                stored = _read(holder)
                kept = {name: hints for name, hints in stored.items() if name_key(holder / name) not in changed}
                if holder == self.folder:
                    kept |= {name: hints for name, hints in changes.items() if hints is not None}
                if kept != stored:
                    with new_file(holder / FILE_NAME, lambda _: None) as file:
                        file.write(format_hints(kept))
                        file.flush()
                        # Unlike a map, this cannot be made again after a power cut.
                        os.fsync(file.fileno())
        self.reload()


def _read(folder: Path) -> dict[str, Hints]:
    lines = read_hints(folder / FILE_NAME) if exists(folder / FILE_NAME) else {}
    return {name: hints for name, hints in lines.items() if hints is not None}
