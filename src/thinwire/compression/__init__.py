"""Vector to message to vector. Nothing here knows about methods or engines."""

from collections.abc import Callable

from thinwire._utils.errors import InputError
from thinwire.compression.base import Compressor, Identity
from thinwire.compression.quantisers import BlockQuantiser, Dithering, Natural, ScaledSign
from thinwire.compression.sparsifiers import RandK, TopK

__all__ = [
    "COMPRESSORS",
    "BlockQuantiser",
    "Compressor",
    "Dithering",
    "Identity",
    "Natural",
    "RandK",
    "ScaledSign",
    "TopK",
    "make_compressor",
]

COMPRESSORS: dict[str, Callable[..., Compressor]] = {
    "none": Identity,
    "topk": TopK,
    "randk": RandK,
    "dither": Dithering,
    "natural": Natural,
    "sign": ScaledSign,
    "quant": BlockQuantiser,
}
_FORMS = "none, topk:K[:BITS], randk:K[:BITS], dither:LEVELS, natural, sign or quant:BITS[:BLOCK]"


def make_compressor(spec: str | Compressor) -> Compressor:
    """Build a compressor from its name and arguments.

    Parameters
    ----------
    spec : str or Compressor
        none, topk:K[:BITS], randk:K[:BITS], dither:LEVELS, natural, sign or quant:BITS[:BLOCK]. An object is returned
        as it is.

    Returns
    -------
    Compressor

    Examples
    --------
    >>> make_compressor("topk:0.1").count(50), make_compressor("topk:1").count(50)
    (5, 1)
    """
    if isinstance(spec, Compressor):
        return spec
    name, *words = str(spec).strip().lower().split(":")
    try:
        return COMPRESSORS[name](*(int(word) if word.isdecimal() else float(word) for word in words))
    except InputError:
        raise
    except (KeyError, TypeError, ValueError):
        raise InputError(f"unknown compressor {spec!r}: use {_FORMS}") from None
