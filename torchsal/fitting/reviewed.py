"""Take the photos and masks to fit to from a labels folder: those that a person has accepted or corrected."""

import io
import os
import posixpath
from pathlib import Path

import numpy as np
from PIL import Image

from torchsal.batch.corrections import Corrections
from torchsal.batch.inputs import Inputs
from torchsal.batch.records import ENDING, Record
from torchsal.errors import FileError, OnError
from torchsal.fitting.photos import Photos, sample_evenly
from torchsal.io.finding import exists, has_image_suffix, walk
from torchsal.io.run_lengths import from_run_lengths
from torchsal.io.shards import is_shard
from torchsal.io.stamps import digest, kind_of, read_stamp
from torchsal.io.writing import NOTES, write_file
from torchsal.labelling.labels import Labels


def labels_folder(inputs: Inputs) -> Path | None:
    """Give the input if it is one folder with objects in it. Among its own photos, they count once reviewed."""
    given = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    if not isinstance(given, list | tuple) or len(given) != 1 or not (folder := Path(given[0])).is_dir():
        return None
    names = list(walk(folder, on_error=lambda *_: None))
    if not any(name.endswith(ENDING) or (is_shard(name) and kind_of(folder / name) == "shard") for name in names):
        return None
    has_photos = any(has_image_suffix(name) and read_stamp(folder / name) is None for name in names)
    return None if has_photos and not Corrections(folder, map(posixpath.dirname, names)).by_name else folder


def reviewed_photos(folder: Path, most: int | None, on_error: OnError) -> Photos:
    """List them. Their masks, and the photos from shards, become files in `scratch_of(folder)`."""
    labels = Labels(folder)
    corrections = Corrections(folder, {posixpath.dirname(name) for name in walk(folder, on_error=lambda *_: None)})

    def is_reviewed(record: Record) -> bool:
        correction = corrections.get(record.mirrored)
        if correction.verdict in ("accepted", "corrected") and record.is_behind(correction.hints):
            on_error(record.name, FileError(f"the objects of {record.name} are older than its correction: run detect"))
            return False
        return correction.verdict in ("accepted", "corrected")

    pairs = []
    for found in labels.with_photos(sample_evenly(list(filter(is_reviewed, labels.records(on_error))), most), on_error):
        record = found.record
        # Named by their content, and never written again, so that an interrupted fit finds its features.
        mask, photo = (
            scratch_of(folder) / f"{digest(record.objects, record.width, record.height)}.png",
            found.location.file,
        )
        if not exists(mask):
            write_file(mask, _mask_of(record), lambda _: None)
        if found.member is not None and not exists(photo := scratch_of(folder) / record.stamp.content):
            write_file(photo, found.member, lambda _: None)
        pairs.append((str(photo), str(mask)))
    if not pairs:
        raise FileError(f"no photo in {folder} is accepted or corrected: run torchsal review on it first")
    return Photos([photo for photo, _ in pairs], dict(enumerate(mask for _, mask in pairs)), "auto")


def scratch_of(folder: Path) -> Path:
    """Name the hidden folder that a fit removes once it is done."""
    return folder / NOTES / "fit"


def _mask_of(record: Record) -> bytes:
    whole = np.zeros((record.height, record.width), bool)
    for found in record.objects:
        mask, (left, top) = from_run_lengths(found["segmentation"])
        whole[top : top + mask.shape[0], left : left + mask.shape[1]] |= mask
    Image.fromarray(whole).save(content := io.BytesIO(), "PNG")
    return content.getvalue()
