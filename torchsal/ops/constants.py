"""Tensors that depend only on a size and a device, built once. Each would cost several kernel launches a pass."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor


def constant(like: Tensor, build: Callable[..., Tensor], *arguments: Hashable) -> Tensor:
    """Give `build(*arguments, device)` for the device of `like`. The result is shared, so never write to it."""
    return _kept(build, *arguments, like.device) if _may_keep(like) else build(*arguments, like.device)


def numbers(like: Tensor, values: tuple[Any, ...], trailing: int = 0) -> Tensor:
    """Give nested tuples as a constant of the dtype of `like`, with so many more dimensions of size 1."""
    table = constant(like, _filled, values, like.dtype)
    return table.view(*table.shape, *[1] * trailing)


def _may_keep(like: Tensor) -> bool:
    """A traced or recorded graph must hold its own constants, and a fake tensor must not outlive its mode."""
    if torch.compiler.is_compiling() or type(like) is not Tensor:
        return False
    return not (like.is_cuda and torch.cuda.is_current_stream_capturing())


@functools.lru_cache(maxsize=256)
def _kept(build: Callable[..., Tensor], *arguments: Hashable) -> Tensor:
    with torch.inference_mode(False):
        return build(*arguments)


def _filled(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    # A copy from the host would synchronise.
    if isinstance(values, tuple):
        return torch.stack([_filled(value, dtype, device) for value in values])
    return torch.full((), values, dtype=dtype, device=device)
