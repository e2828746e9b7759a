"""The options that every method takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args, get_origin, get_type_hints

import torch

from torchsal.errors import UsageError, require
from torchsal.features.network import Precision


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options that every method takes. Each method's subclass adds its own."""

    working_size: int = 224
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    precision: Precision = "auto"
    compile: bool = False

    def __post_init__(self) -> None:
        for name, kind in get_type_hints(type(self)).items():
            value = getattr(self, name)
            if get_origin(kind) is Literal:
                require(value in get_args(kind), f"{name} must be one of {get_args(kind)}, not {value!r}")
            elif kind in (int, float, bool):
                require(isinstance(value, kind | int), f"{name} must be of type {kind.__name__}, not {value!r}")
        require(
            32 <= self.working_size <= 1024 and self.working_size % 8 == 0,
            f"working_size must be a multiple of 8 from 32 to 1024, not {self.working_size}",
        )
        require((self.mean is None) == (self.std is None), "give mean= and std= together")
        for name in ("mean", "std") if self.mean is not None else ():
            object.__setattr__(self, name, _for_each_channel(name, getattr(self, name)))


def _for_each_channel(name: str, given: object) -> tuple[float, ...]:
    try:
        values = torch.as_tensor(given, dtype=torch.float64, device="cpu").flatten().tolist()
    except TypeError, ValueError:
        values = []
    if len(values) not in (1, 3):
        raise UsageError(f"{name} must hold one number for each of R, G and B")
    return tuple(values * (3 // len(values)))
