"""Write objects as COCO JSON."""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import IO, Any

from torchsal.errors import FileError
from torchsal.io.finding import identity
from torchsal.io.stamps import Stamp, read_stamp
from torchsal.io.writing import check_output_file, new_file, only_over
from torchsal.labelling.export import Export
from torchsal.labelling.labels import Found
from torchsal.labelling.outlines import polygon

_KIND = "coco-export"


def write_coco(export: Export, path: Path, polygons: bool = False) -> list[Path]:
    """Write the photos and their objects, and list the files: with a split, the second is `<stem>.val.json`."""

    def guard(path: Path) -> None:
        if identity(path) in export.inputs:
            raise FileError(f"{path} is an input, so it stays: choose another name")
        only_over(_KIND, export.overwrite)(path)
        if not export.overwrite and (stamp := read_stamp(path)) and stamp.content != _digest_of_body(path):
            raise FileError(f"{path} may have been edited since it was exported: --overwrite replaces it")

    paths = {"train": path} | ({"val": path.with_stem(f"{path.stem}.val")} if export.val else {})
    for each in paths.values():
        check_output_file(each, (".json",), guard)
    with contextlib.ExitStack() as stack:
        writers = {
            side: _Writer(
                export,
                stack.enter_context(new_file(each, guard)),
                stack.enter_context(tempfile.TemporaryFile(dir=path.parent)),
            )
            for side, each in paths.items()
        }
        for found in export.chosen():
            writers[export.side_of(found.record)].add(found, polygons)
        export.require_sound(path)
        for writer in writers.values():
            writer.finish()
    return list(paths.values())


class _Writer:
    """Fills one file. Categories count from 1, and no two files of an export share an image's or an object's id."""

    def __init__(self, export: Export, file: IO[bytes], annotations: IO[bytes]) -> None:
        self.export, self.file, self.annotations = export, file, annotations
        self.ids = {name: number for number, name in enumerate(export.classes, start=1)}
        categories = [{"id": number, "name": name} for name, number in self.ids.items()]
        # The digest of all that follows goes here, once that is known.
        file.write(_first_line(hashlib.sha256().hexdigest()))
        file.write(f'"licenses": [], "categories": {json.dumps(categories)}, "images": ['.encode())
        self.images_start = file.tell()

    def add(self, found: Found, polygons: bool) -> None:
        export, record = self.export, found.record
        name = Path(os.path.relpath(found.location.photo, export.base)).as_posix()
        image = {"id": export.photos, "file_name": name, "width": record.width, "height": record.height}
        image |= {"confidence": record.confidence, "review": export.verdict_of(record)}
        self.file.write(_item(image, self.file.tell() > self.images_start))
        for number, each in enumerate(record.objects, start=export.objects - len(record.objects) + 1):
            left, top, right, bottom = each["box"]
            fields = {"id": number, "image_id": export.photos, "category_id": self.ids[export.class_of(record)]}
            shape = {"bbox": [left, top, right - left, bottom - top], "iscrowd": 0}
            shape |= {key: each[key] for key in ("area", "score", "segmentation")}
            if polygons:
                shape["segmentation"] = [polygon(each, (record.width, record.height), True).round(2).ravel().tolist()]
            self.annotations.write(_item(fields | shape, self.annotations.tell() > 0))

    def finish(self) -> None:
        self.file.write(b'\n], "annotations": [')
        self.annotations.seek(0)
        shutil.copyfileobj(self.annotations, self.file)
        self.file.write(b"\n]}\n")
        self.file.seek(0)
        self.file.write(_first_line(_digest_of_body(Path(self.file.name))))


def _first_line(digest: str) -> bytes:
    return f'{{"info": {json.dumps({"description": str(Stamp(_KIND, content=digest))})},\n'.encode()


def _digest_of_body(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(len(_first_line(hashlib.sha256().hexdigest())))
        return hashlib.file_digest(file, "sha256").hexdigest()


def _item(fields: dict[str, Any], follows: bool) -> bytes:
    return b"," * follows + b"\n" + json.dumps(fields).encode()
