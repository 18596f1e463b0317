"""Saving a Matplotlib figure."""

import io
import warnings
from pathlib import Path
from typing import Any

from thinwire._utils.errors import InputError, require
from thinwire._utils.storage import write_atomically

FORMATS = ("png", "svg", "pdf")


def image_format(file: Path) -> str:
    """The format that the file's name asks for. Also fails if Matplotlib is missing."""
    require("matplotlib", "plot")
    if file.suffix[1:].lower() not in FORMATS:
        raise InputError(f"cannot draw {file}: its name must end in .png, .svg or .pdf")
    return file.suffix[1:].lower()


def save_figure(figure: Any, file: Path, dpi: int = 150) -> None:
    kind, image = image_format(file), io.BytesIO()
    with require("matplotlib", "plot").rc_context({"pdf.fonttype": 42}), warnings.catch_warnings():  # no Type 3 fonts
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(image, format=kind, dpi=dpi)
    write_atomically(file, image.getvalue())
