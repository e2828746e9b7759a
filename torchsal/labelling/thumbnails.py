"""Draw a photo small, with its objects' outlines."""

import io
import itertools

from PIL import Image, ImageDraw

from torchsal.inference.results import as_picture
from torchsal.io.decoding import Encoded
from torchsal.io.images import read_photo
from torchsal.labelling.labels import Found
from torchsal.labelling.outlines import outlines

COLOURS = "#ff3b6b", "#22d3ee", "#facc15", "#a78bfa", "#4ade80", "#fb923c", "#60a5fa", "#f0abfc"
"""Each object of a photo takes the next."""
_SIDE = 440


def thumbnail(found: Found) -> bytes:
    """Give a JPEG."""
    record = found.record
    scale = _SIDE / max(record.width, record.height)
    photo = read_photo(Encoded(record.name, found.read()), spare_scale=lambda _: 1 / scale)
    picture = as_picture(photo.pixels, (max(round(record.height * scale), 1), max(round(record.width * scale), 1)))
    # Pillow does not smooth lines, so they are drawn twice as large.
    for each, colour in zip(record.objects, itertools.cycle(COLOURS)):
        if rings := [(ring * 2 * scale).ravel().tolist() for ring in outlines(each, 0.5 / scale)]:
            left, top, right, bottom = (round(side * scale) for side in each["box"])
            draw = ImageDraw.Draw(lines := Image.new("L", (2 * picture.width, 2 * picture.height)))
            for ring in rings:
                draw.line(ring + ring[:2], 255, 7)
            box = max(left - 3, 0), max(top - 3, 0), min(right + 3, picture.width), min(bottom + 3, picture.height)
            picture.paste(colour, box, lines.reduce(2, (2 * box[0], 2 * box[1], 2 * box[2], 2 * box[3])))
    picture.save(jpeg := io.BytesIO(), "JPEG", quality=82)
    return jpeg.getvalue()
