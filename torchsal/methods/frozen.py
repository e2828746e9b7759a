"""A module whose weights a parent cannot reach."""

import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn


class Frozen(nn.Module):
    """Keeps its layers out of `state_dict()`, `parameters()` and `modules()`, and moves them between devices itself.

    No checkpoint, optimiser, EMA, init loop or `requires_grad_` of a parent then touches them.
    """

    def __init__(self) -> None:
        super().__init__()
        self.training = False

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def held(self) -> nn.Module:
        """Give the layers, as the children and parameters of an ordinary module."""
        holder = nn.Module()
        for name, value in vars(self).items():
            if isinstance(value, nn.Module | nn.Parameter):
                setattr(holder, name, value)
        return holder

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode, whatever a parent asks."""
        return super().train(False)

    def moved(self) -> None:
        """Adapt to a new device."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow a parent to its device, but not into its `.half()`, memory format or `to_empty`."""
        holder = self.held()
        if (weight := next(holder.parameters(), None)) is not None:
            with torch.inference_mode(False):
                holder.to(fn(weight.new_empty(0)).device)
                vars(self).update(holder.named_parameters(recurse=False))
                self.moved()
        return self

    def _load_from_state_dict(
        self, state: dict[str, Tensor], prefix: str, _: Any, strict: bool, missing: Any, unexpected: list[str], *__: Any
    ) -> None:
        """Take the weights from a checkpoint of torchsal 0.1, which holds them."""
        given = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        stored = {key: value for key, value in given.items() if key.split(".")[0] in ("network", "prior", "bank")}
        unexpected += [prefix + key for key in given if key not in stored]
        holder = self.held()
        if {k: v.shape for k, v in stored.items()} == {k: v.shape for k, v in holder.state_dict().items()}:
            holder.load_state_dict(stored)
        elif stored:
            warnings.warn(
                f"the checkpoint's {prefix}* is another torchsal method than this model's, so it is not used: "
                'name the method that it was saved with, such as torchsal.load("dino")',
                stacklevel=2,
            )
