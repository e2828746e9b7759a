"""Keep recent models for the next call."""

import functools
import os
from typing import Any

import torch

from torchsal.io.finding import signature
from torchsal.methods import Options, load
from torchsal.methods.base import Detector


def cached_model(method: str | None, device: torch.device, options: Options) -> Detector:
    """Load a model on to a device, or reuse a recent one if its options and the files they name have not changed."""
    hashable = tuple((name, _hashable(value)) for name, value in sorted(options.items()) if value is not None)
    files = (options.get("weights"), options.get("prior"))
    signatures = tuple(signature(f) for f in files if isinstance(f, str | os.PathLike) and os.path.exists(f))
    return _load(method, device, hashable, signatures)


@functools.lru_cache(maxsize=4)
def _load(method: str, device: torch.device, options: tuple[tuple[str, Any], ...], signatures: object) -> Detector:
    return load(method, **dict(options)).to(device)


def _hashable(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(_hashable, value)) if isinstance(value, list | tuple) else value
