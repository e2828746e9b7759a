"""Write objects as COCO JSON."""

import hashlib
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from torchsal.errors import FileError
from torchsal.io.finding import identity
from torchsal.io.stamps import Stamp, read_stamp
from torchsal.io.writing import check_output_file, new_file, only_over
from torchsal.labelling.export import Export

_KIND = "coco-export"


def write_coco(export: Export, path: Path) -> None:
    """Write the photos and their run-length masks. Categories count from 1."""

    def guard(path: Path) -> None:
        if identity(path) in export.inputs:
            raise FileError(f"{path} is an input, so it stays: choose another name")
        only_over(_KIND, export.overwrite)(path)
        if not export.overwrite and (stamp := read_stamp(path)) and stamp.content != _digest_of_body(path):
            raise FileError(f"{path} may have been edited since it was exported: --overwrite replaces it")

    check_output_file(path, (".json",), guard)
    ids = {name: number for number, name in enumerate(export.classes, start=1)}
    categories = [{"id": number, "name": name} for name, number in ids.items()]
    with new_file(path, guard) as file, tempfile.TemporaryFile(dir=path.parent) as annotations:
        # The digest of all that follows goes here, once that is known.
        file.write(_first_line(hashlib.sha256().hexdigest()))
        file.write(f'"licenses": [], "categories": {json.dumps(categories)}, "images": ['.encode())
        for record, location, _ in export.chosen():
            name = Path(os.path.relpath(location.photo, export.base)).as_posix()
            image = {"id": export.photos, "file_name": name, "width": record.width, "height": record.height}
            file.write(_item(image | {"confidence": record.confidence}))
            for number, found in enumerate(record.objects, start=export.objects - len(record.objects) + 1):
                left, top, right, bottom = found["box"]
                annotation = {"id": number, "image_id": export.photos, "category_id": ids[export.class_of(record)]}
                shape = {"bbox": [left, top, right - left, bottom - top], "iscrowd": 0}
                annotations.write(
                    _item(annotation | shape | {key: found[key] for key in ("area", "score", "segmentation")})
                )
        export.require_sound(path)
        file.write(b'\n], "annotations": [')
        annotations.seek(0)
        shutil.copyfileobj(annotations, file)
        file.write(b"\n]}\n")
        file.seek(0)
        file.write(_first_line(_digest_of_body(Path(file.name))))


def _first_line(digest: str) -> bytes:
    return f'{{"info": {json.dumps({"description": str(Stamp(_KIND, content=digest))})},\n'.encode()


def _digest_of_body(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(len(_first_line(hashlib.sha256().hexdigest())))
        return hashlib.file_digest(file, "sha256").hexdigest()


def _item(fields: dict[str, Any]) -> bytes:
    return b"," * (fields["id"] > 1) + b"\n" + json.dumps(fields).encode()
