"""Save Matplotlib figures, with a stamp."""

import io
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from PIL import Image

from torchsal.io.encoding import encode
from torchsal.io.stamps import KEY, Stamp
from torchsal.io.writing import Guard, write_file

SUFFIXES = ".png", ".pdf", ".svg", ".jpg", ".jpeg"
_DPI = 130


def save_figure(figure: Figure, path: Path, kind: str, guard: Guard) -> None:
    """Write a figure in the format that its suffix names."""
    buffer, form, stamp = io.BytesIO(), path.suffix[1:].lower(), Stamp(kind)
    is_jpeg = form in ("jpg", "jpeg")
    fields: Any = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}.get(form, {KEY: str(stamp)})
    # Publishers refuse Matplotlib's default, Type 3 fonts.
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(buffer, format="png" if is_jpeg else form, dpi=_DPI, metadata=fields)
    content = encode(Image.open(buffer).convert("RGB"), "jpg", stamp) if is_jpeg else buffer.getvalue()
    comments = {"pdf": f"% {stamp}\n", "svg": f"<!-- {stamp} -->\n"}
    # A PDF's offsets must not move, and its last lines must stay last.
    head, end, tail = content.rpartition(b"startxref" if form == "pdf" else b"</svg>")
    write_file(path, head + comments[form].encode() + end + tail if form in comments else content, guard)
