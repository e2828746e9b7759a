"""Write one page of the least confident photos, to look at and pass on."""

import base64
import heapq
import html
import string
from collections.abc import Iterator
from pathlib import Path

from torchsal.batch.corrections import Corrections
from torchsal.batch.records import Record
from torchsal.errors import FileError, OnError, printable
from torchsal.io.stamps import Stamp
from torchsal.io.writing import check_output_file, only_over, write_file
from torchsal.labelling.labels import Found, Labels
from torchsal.labelling.thumbnails import thumbnail
from torchsal.runtime.threads import Workers

_KIND = "review-page"
_TEMPLATE = Path(__file__).with_name("sheet.html")
_CARD = (
    '<figure><img src="data:image/jpeg;base64,{}" alt="">'
    "<figcaption><b>{}</b><span>{}</span><i>{}</i></figcaption></figure>"
)


def write_sheet(
    folder: Path, path: Path, most: int, photos: Path | None, overwrite: bool, on_error: OnError
) -> tuple[int, int]:
    """Write a page that needs no server or network. Give how many photos it shows, and how many there are."""
    check_output_file(path, (".html", ".htm"), guard := only_over(_KIND, overwrite))
    labels, total = Labels(folder, photos), 0

    def counted() -> Iterator[Record]:
        nonlocal total
        for record in labels.records(on_error):
            total += 1
            yield record

    chosen = heapq.nsmallest(most, counted(), lambda record: record.confidence)
    corrections, cards = Corrections(folder, {str(Path(record.file).parent) for record in chosen}), []
    # Each thread may hold a whole photo.
    with Workers(min(Workers().count, 4)) as pool:
        by_shard = sorted(chosen, key=lambda record: record.shard or "")
        for record, jpeg in pool.map(_drawn, labels.with_photos(by_shard, on_error)):
            if isinstance(jpeg, FileError):
                on_error(record.name, jpeg)
                continue
            confidence = f"{record.confidence:.2f}" if record.objects else "nothing found"
            texts = confidence, html.escape(printable(record.name)), corrections.get(record.mirrored).verdict or ""
            cards.append((record.confidence, record.name, _CARD.format(base64.b64encode(jpeg).decode(), *texts)))
    fields = {"stamp": Stamp(_KIND), "shown": len(cards), "total": total}
    page = string.Template(_TEMPLATE.read_text("utf-8")).substitute(
        fields, cards="\n".join(c[2] for c in sorted(cards))
    )
    write_file(path, page.encode(), guard)
    return len(cards), total


def _drawn(found: Found) -> tuple[Record, bytes | FileError]:
    try:
        return found.record, thumbnail(found)
    except FileError as error:
        return found.record, error
