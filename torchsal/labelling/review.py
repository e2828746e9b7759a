"""Write the page on which a user corrects the least confident photos."""

import base64
import heapq
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from torchsal.batch.records import Record
from torchsal.errors import FileError, OnError
from torchsal.io.decoding import Encoded
from torchsal.io.images import read_image
from torchsal.io.stamps import Stamp
from torchsal.io.writing import check_output_file, only_over, write_file
from torchsal.labelling.labels import Found, Labels
from torchsal.labelling.outlines import outlines
from torchsal.ops.resample import resize
from torchsal.runtime.threads import Workers

_LONGEST_SIDE = 480
_TEMPLATE = Path(__file__).with_name("review.html")


def write_review(
    folder: Path, path: Path, most: int, photos: Path | None, overwrite: bool, on_error: OnError
) -> tuple[int, int]:
    """Write a page that needs no server or network. Give how many photos it shows, and how many there are."""
    guard = only_over("review-page", overwrite)
    check_output_file(path, (".html", ".htm"), guard)
    labels, earlier, total = Labels(folder, photos), [], 0

    def noted() -> Iterator[Record]:
        nonlocal total
        for record in labels.records(on_error):
            total += 1
            if record.hints and not record.one_off:
                earlier.append({"photo": record.name} | record.hints)
            yield record

    chosen = sorted(
        heapq.nsmallest(most, noted(), lambda record: record.confidence), key=lambda record: record.shard or ""
    )
    cards = []
    # Each thread holds a whole photo.
    with Workers(min(Workers().count, 4)) as pool:
        for record, card in pool.map(_card, labels.with_photos(chosen, on_error)):
            if isinstance(card, FileError):
                on_error(record.name, card)
            else:
                cards.append(card)
    cards.sort(key=lambda card: (card["confidence"], card["photo"]))
    # With no "<" in it, no name can end the script element.
    data = json.dumps({"cards": cards, "hints": earlier, "total": total}).replace("<", "\\u003c")
    page = _TEMPLATE.read_text(encoding="utf-8").replace("STAMP", str(Stamp("review-page")), 1).replace("DATA", data, 1)
    write_file(path, page.encode(), guard)
    return len(cards), total


def _card(found: Found) -> tuple[Record, Any]:
    record = found.record
    scale = min(_LONGEST_SIDE / max(record.width, record.height), 1)
    try:
        small = resize(
            read_image(Encoded(record.name, found.read()))[None],
            (max(round(record.height * scale), 1), max(round(record.width * scale), 1)),
        )
    except FileError as error:
        return record, error
    Image.fromarray(small[0].permute(1, 2, 0).numpy()).save(jpeg := io.BytesIO(), "JPEG", quality=80)
    rings = [ring for each in record.objects for ring in outlines(each, 0.5 / scale)]
    return record, {
        "photo": record.name,
        "width": record.width,
        "height": record.height,
        "confidence": record.confidence,
        "objects": len(record.objects),
        "outline": "".join("M" + " ".join(f"{x:.1f},{y:.1f}" for x, y in ring) + "Z" for ring in rings),
        "jpeg": base64.b64encode(jpeg.getvalue()).decode(),
    }
