"""Keep a caller's autocast and half-precision tensors out of the stages."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def full_precision[**P, R](stage: Callable[P, R]) -> Callable[P, R]:
    """Run a stage with autocast off, and with any float16 or bfloat16 argument as float32."""

    @functools.wraps(stage)
    def guarded(*arguments: P.args, **keywords: P.kwargs) -> R:
        given: Any = [_widened(value) for value in arguments]
        named: Any = {name: _widened(value) for name, value in keywords.items()}
        with without_autocast(*given, *named.values()):
            return stage(*given, **named)

    return guarded


def without_autocast(*values: object) -> torch.autocast:
    """Turn autocast off on the device that the tensors among some values are on."""
    types = [
        value.device.type for value in values if isinstance(value, Tensor) and value.device.type in ("cuda", "mps")
    ]
    return torch.autocast(types[0] if types else "cpu", enabled=False)


def _widened(value: object) -> object:
    return value.float() if isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16) else value
