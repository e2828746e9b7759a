"""Write objects as a data set for COCO's or Ultralytics's readers. Only one photo's are in memory at a time."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from torchsal.errors import FileError, OnError
from torchsal.io.stamps import Stamp
from torchsal.io.writing import check_output_file, new_file, only_over, write_file
from torchsal.labelling.records import Record, outlines, read_records, with_photos

LONE_CLASS = "object"
_POLYGON_TOLERANCE = 0.001
"""As a share of the photo's longer side, and at least half a pixel."""
_MANIFEST = ".torchsal/exported"


@dataclass
class Export:
    """The records of one folder, as a data set.

    Args:
        folder: What `torchsal detect --save objects` wrote.
        on_error: Told of each record or photo that cannot be read.
        min_confidence: Less confident photos are left out whole.
        class_name: One class for all. By default each top-level folder is a class, as for ImageFolder.
        overwrite: Whether files that torchsal did not export may be replaced.
    """

    folder: Path
    on_error: OnError
    min_confidence: float = 0
    class_name: str | None = None
    overwrite: bool = False
    photos: int = 0
    objects: int = 0
    left_out: int = 0

    def __post_init__(self) -> None:
        # From every record, so that a class keeps its number at any confidence.
        names = {self._class_of(record) for record in read_records(self.folder, lambda *_: None)}
        self.classes = {name: number for number, name in enumerate(sorted(names))}

    def __str__(self) -> str:
        return f"{self.photos} photos, {self.objects} objects, {self.left_out} less confident photos left out"

    def coco(self, path: Path) -> None:
        """Write COCO JSON, with run-length masks. Its categories count from 1."""
        guard = only_over("coco-export", self.overwrite)
        check_output_file(path, (".json",), guard)
        categories = [{"id": number + 1, "name": name} for name, number in self.classes.items()]
        start = {"info": {"description": str(Stamp("coco-export"))}, "licenses": [], "categories": categories}
        with new_file(path, guard) as file, tempfile.TemporaryFile(dir=path.parent) as annotations:
            file.write(json.dumps(start).encode()[:-1] + b', "images": [')
            for record in self._chosen():
                self.photos += 1
                image = {"id": self.photos, "file_name": record.name, "width": record.width, "height": record.height}
                file.write(_item(image | {"confidence": record.confidence}, self.photos))
                for found in record.objects:
                    self.objects += 1
                    annotations.write(_item(self._annotation(record, found), self.objects))
            file.write(b'\n], "annotations": [')
            annotations.seek(0)
            shutil.copyfileobj(annotations, file)
            file.write(b"\n]}\n")

    def yolo(self, target: Path, polygons: bool, photos: Path | None) -> None:
        """Write images/train, labels/train and data.yaml. What an earlier export left and this one lacks is removed."""
        settings, manifest, guard = target / "data.yaml", target / _MANIFEST, only_over("yolo-export", self.overwrite)
        check_output_file(settings, (".yaml",), guard)
        earlier = set(map(json.loads, manifest.read_text().splitlines())) if manifest.exists() else set()
        written: set[str] = set()

        def keep_foreign(path: Path) -> None:
            if not self.overwrite and path.relative_to(target).as_posix() not in earlier:
                raise FileError(f"{path} exists and was not exported by torchsal: --overwrite replaces it")

        manifest.parent.mkdir(exist_ok=True)
        with manifest.open("a", buffering=1) as log:
            for record, photo in with_photos(self._chosen(), self.folder, photos, self.on_error):
                name = PurePosixPath(record.name)
                # The reader finds a label by its image's stem, so two images must not share one.
                name = name.with_name(name.name + name.suffix) if _label_of(name) in written else name
                lines = "".join(self._line(record, found, polygons) for found in record.objects)
                # Copies, since Ultralytics rewrites a JPEG that it takes for damaged.
                files = {f"images/train/{name}": photo.content, _label_of(name): lines.encode()}
                for file in filter(lambda file: os.path.lexists(target / file), files):
                    keep_foreign(target / file)
                for file, content in files.items():
                    log.write(json.dumps(file) + "\n")
                    write_file(target / file, content, keep_foreign)
                written.update(files)
                self.photos, self.objects = self.photos + 1, self.objects + len(record.objects)
        for file in earlier - written:
            if file.startswith(("images/train/", "labels/train/")) and ".." not in Path(file).parts:
                (target / file).unlink(missing_ok=True)
        write_file(manifest, "".join(json.dumps(file) + "\n" for file in sorted(written)).encode(), lambda _: None)
        # With no `path`, the folders are relative to this file. A JSON string is a YAML one too.
        names = "".join(
            f"  {number}: {json.dumps(name, ensure_ascii=False)}\n" for name, number in self.classes.items()
        )
        text = f"# {Stamp('yolo-export')}\ntrain: images/train\nval: images/train\nnames:\n{names}"
        write_file(settings, text.encode(errors="replace"), guard)

    def _chosen(self) -> Iterator[Record]:
        self.photos = self.objects = self.left_out = 0
        for record in read_records(self.folder, self.on_error):
            if record.confidence >= self.min_confidence:
                yield record
            else:
                self.left_out += 1

    def _class_of(self, record: Record) -> str:
        *folders, _ = PurePosixPath(record.member).parts
        return self.class_name or (folders[0] if folders else LONE_CLASS)

    def _annotation(self, record: Record, found: dict[str, Any]) -> dict[str, Any]:
        left, top, right, bottom = found["box"]
        ids = {"id": self.objects, "image_id": self.photos, "category_id": self.classes[self._class_of(record)] + 1}
        shape = {"bbox": [left, top, right - left, bottom - top], "iscrowd": 0}
        return ids | shape | {key: found[key] for key in ("area", "score", "segmentation")}

    def _line(self, record: Record, found: dict[str, Any], polygons: bool) -> str:
        left, top, right, bottom = found["box"]
        points: Any = [((left + right) / 2, (top + bottom) / 2), (right - left, bottom - top)]
        if polygons:
            points = outlines(found, max(_POLYGON_TOLERANCE * max(record.width, record.height), 0.5))[0]
        shares = (min(max(share, 0), 1) for x, y in points for share in (x / record.width, y / record.height))
        return f"{self.classes[self._class_of(record)]} {' '.join(f'{share:.6f}' for share in shares)}\n"


def _item(fields: dict[str, Any], number: int) -> bytes:
    return b"," * (number > 1) + b"\n" + json.dumps(fields).encode()


def _label_of(image: PurePosixPath) -> str:
    return f"labels/train/{image.with_suffix('.txt')}"
