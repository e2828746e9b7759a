"""Write objects as a data set for Ultralytics. What the user has changed in an earlier one stays."""

import json
import os
import posixpath
import re
from pathlib import Path
from typing import Any

from torchsal.batch.records import Record
from torchsal.errors import FileError
from torchsal.io.decoding import Encoded
from torchsal.io.finding import exists, identity, walk
from torchsal.io.stamps import Stamp, kind_of
from torchsal.io.stripping import stripped
from torchsal.io.writing import NOTES, check_output_file, locked
from torchsal.labelling.export import Export
from torchsal.labelling.labels import Found
from torchsal.labelling.outlines import polygon
from torchsal.labelling.staging import MANIFEST, Staging

_KIND, _SETTINGS, _REVIEWED = "yolo-export", "data.yaml", "reviewed.txt"
_IMAGES, _LABELS = ("images/train/", "images/val/"), ("labels/train/", "labels/val/")


def write_yolo(export: Export, folder: Path, polygons: bool) -> int:
    """Write images, labels and data.yaml, and count the photos that stay as the user changed them."""

    def guard(settings: Path) -> None:
        if not (export.overwrite or exists(folder / MANIFEST) or kind_of(settings) in (_KIND, "empty file")):
            raise FileError(f"{settings} exists and was not exported by torchsal: --overwrite replaces it")

    check_output_file(folder / _SETTINGS, (".yaml",), guard)
    with locked(folder / NOTES / "export.lock"):
        staging = Staging(folder)
        try:
            return _Dataset(export, staging, polygons).write()
        finally:
            staging.discard()


class _Dataset:
    """One export to a folder. A sample is an image with its label, named by their common stem."""

    def __init__(self, export: Export, staging: Staging, polygons: bool) -> None:
        self.export, self.staging, self.polygons, self.folder = export, staging, polygons, staging.folder
        settings = self.folder / _SETTINGS
        self.settings = settings.read_text("utf-8", "surrogateescape") if settings.is_file() else ""
        self.earlier_classes = staging.classes or [
            json.loads(name) for name in re.findall(r'(?m)^  \d+: (".*")$', self.settings)
        ]
        self.own = {name for name in staging.earlier if self.is_own(name)}
        # With no image left, the user has cleared the folder, and does not want every sample to stay away.
        has_images = (self.folder / "images").is_dir() and any(walk(self.folder / "images"))
        changed = [name for name in self.own if has_images and not export.overwrite and not staging.is_unchanged(name)]
        self.kept = {_sample_of(name) for name in changed}
        had_val = any(name.startswith(_LABELS[1]) for name in staging.earlier)
        is_edited = self.settings not in ("", _settings(self.earlier_classes, "val" if had_val else "train"))
        self.keeps_settings = is_edited and not export.overwrite
        # Labels that stay, and those of a split, need their classes' numbers to stay too.
        self.classes = list(
            dict.fromkeys([*self.earlier_classes * bool(self.kept or self.keeps_settings), *export.classes])
        )
        self.reviewed: list[str] = []
        self.numbers = {name: number for number, name in enumerate(self.classes)}

    def is_own(self, name: str) -> bool:
        """Say whether a file of the last export was torchsal's to write. 0.2.0 also listed the user's own photos."""
        if not name.startswith(_IMAGES + _LABELS) or identity(self.folder / name) in self.export.inputs:
            return False
        is_unproven = self.staging.classes is None and name.startswith(_IMAGES) and self.lies_among_photos(name)
        return not is_unproven

    def lies_among_photos(self, name: str) -> bool:
        return any(Path(os.path.realpath(self.folder / name)).is_relative_to(root) for root in self.export.roots)

    def write(self) -> int:
        staging, samples = self.staging, set[str]()
        for found in self.export.chosen():
            sample = _loadable(found.record.stem)
            while sample in samples:
                sample += "_"
            samples.add(sample)
            if sample not in self.kept:
                self.add(found, sample)
        self.export.require_sound(self.folder / _SETTINGS)
        settings = self.new_settings()
        if settings != self.settings:
            staging.add(_SETTINGS, settings.encode("utf-8", "surrogateescape"))
        # This list is only ever made from the corrections, so a file of the user's under its name is not touched.
        is_listed = not exists(self.folder / _REVIEWED) or staging.is_unchanged(_REVIEWED) or self.export.overwrite
        if is_listed and (self.reviewed or _REVIEWED in staging.earlier):
            staging.add(_REVIEWED, "".join(f"./{name}\n" for name in self.reviewed).encode("utf-8", "surrogateescape"))
        staging.written |= {name: staging.earlier[name] for name in self.own if _sample_of(name) in self.kept}
        # Ultralytics names its cache of the labels after the first one's folder.
        folders = {posixpath.dirname(name) for name in self.own | set(staging.written) if name.startswith(_LABELS)}
        folders.update(map(posixpath.dirname, _LABELS[: 1 + bool(self.export.val)]))
        staging.switch(
            [*(self.own - set(staging.written)), *(f"{os.path.splitext(folder)[0]}.cache" for folder in folders)],
            self.classes,
        )
        return len(self.kept)

    def add(self, found: Found, sample: str) -> None:
        record = found.record
        try:
            # Copies, since Ultralytics rewrites a JPEG that it takes for damaged.
            content, suffix = stripped(Encoded(record.name, found.read()))
        except FileError as error:
            self.export.fail(record.name, error)
            return
        own_suffix = posixpath.splitext(record.photo)[1]
        is_apt = own_suffix.lower().replace("jpeg", "jpg") == suffix
        # A photo that lies in its place already is the user's original, and needs only its label, on its own side.
        own = identity(found.location.file)
        home = next(
            (s for s in ("train", "val") if identity(self.folder / f"images/{s}/{sample}{own_suffix}") == own), None
        )
        side = home or self.export.side_of(record)
        image = f"images/{side}/{sample}{own_suffix if is_apt or home else suffix}"
        files = {f"labels/{side}/{sample}.txt": "".join(self.line(record, each) for each in record.objects).encode()}
        files |= {} if home else {image: content}
        self.reviewed += [image] * bool(self.export.verdict_of(record))
        for name, content in files.items():
            if name not in self.own and exists(path := self.folder / name, "write"):
                if identity(path) in self.export.inputs or (name.startswith(_IMAGES) and self.lies_among_photos(name)):
                    raise FileError(f"{path} is an input, so it stays: choose another folder")
                if not self.export.overwrite:
                    raise FileError(f"{path} exists and was not exported by torchsal: --overwrite replaces it")
            self.staging.add(name, content)

    def line(self, record: Record, found: dict[str, Any]) -> str:
        left, top, right, bottom = found["box"]
        points: Any = [((left + right) / 2, (top + bottom) / 2), (right - left, bottom - top)]
        if self.polygons:
            points = polygon(found, (record.width, record.height), holes=False)
        shares = (min(max(share, 0), 1) for x, y in points for share in (x / record.width, y / record.height))
        return f"{self.numbers[self.export.class_of(record)]} {' '.join(f'{share:.6f}' for share in shares)}\n"

    def new_settings(self) -> str:
        """Give data.yaml. In one that the user has edited, only the classes change, and a `val` that was never set."""
        has_val = any(name.startswith(_LABELS[1]) for name in self.staging.written)
        if not self.keeps_settings:
            return _settings(self.classes, "val" if has_val else "train")
        if self.classes != self.earlier_classes and _names(self.earlier_classes) not in self.settings:
            added = ", ".join(self.classes[len(self.earlier_classes) :])
            raise FileError(f"{self.folder / _SETTINGS} has edited names, and lacks {added}: --overwrite replaces it")
        settings = re.sub(r"(?m)^val: images/train$", "val: images/val", self.settings) if has_val else self.settings
        return settings.replace(_names(self.earlier_classes), _names(self.classes))


def _settings(classes: list[str], val: str) -> str:
    """With no `path`, the folders are relative to this file."""
    return f"# {Stamp(_KIND)}\ntrain: images/train\nval: images/{val}\n{_names(classes)}"


def _names(classes: list[str]) -> str:
    """A JSON string is a YAML one too."""
    lines = (f"  {number}: {json.dumps(name, ensure_ascii=False)}\n" for number, name in enumerate(classes))
    return "names:\n" + "".join(lines).encode(errors="replace").decode()


def _loadable(stem: str) -> str:
    """Ultralytics looks for labels beside the last folder named `images`, and passes over hidden names."""
    return re.sub(r"(?<![^/])(?=images/|\.)", "_", stem)


def _sample_of(name: str) -> str:
    return posixpath.splitext(name.split("/", 2)[2])[0]
