"""Low-rank adapters (Hu et al., 2022) on a transformer's last blocks: merged to run, and kept apart to train."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchsal.features.vit import ViT
from torchsal.runtime.private import PackedLinear

RANK = 16
TUNED_BLOCKS = 4


class AdaptedLinear(nn.Module):
    """A frozen linear layer, to whose weight the product of two thin matrices is added."""

    def __init__(self, base: PackedLinear, down: Tensor, up: Tensor) -> None:
        super().__init__()
        self.base = base
        # Folded layer scales leave rows of very unequal norms. Relative to those, one learning rate suits them all.
        self.row_norms = base.weight.float().norm(dim=1, keepdim=True).clamp(min=1e-6)
        self.down, self.relative_up = nn.Parameter(down, False), nn.Parameter(up / self.row_norms, False)

    @property
    def up(self) -> Tensor:
        """The second matrix, as it is stored."""
        return self.relative_up * self.row_norms

    @property
    def weight(self) -> Tensor:
        """The merged weight."""
        return self.base.weight + (self.up @ self.down).to(self.base.weight.dtype)

    @property
    def bias(self) -> Tensor:
        """The frozen layer's."""
        return self.base.bias

    def forward(self, input: Tensor) -> Tensor:
        """Apply the layer unmerged, which spares the backward pass a gradient for the whole weight."""
        rows = input.flatten(0, -2)
        output = F.linear(rows, self.base.weight, self.bias)
        output = output.addmm_(F.linear(rows, self.down.to(rows.dtype)), self.up.T.to(rows.dtype))
        return (F.gelu(output) if self.base.gelu else output).unflatten(0, input.shape[:-1])


def adapter_shapes(backbone: ViT) -> dict[str, tuple[int, ...]]:
    """List the tensors that a prior holds for a tuned backbone."""
    shapes: dict[str, tuple[int, ...]] = {}
    for name, layer in _tuned_layers(backbone).items():
        shapes |= {f"{name}.down": (RANK, layer.in_features), f"{name}.up": (layer.out_features, RANK)}
    return shapes


def merge_adapters(backbone: ViT, adapters: dict[str, Tensor]) -> None:
    """Add adapters into a float32 backbone's weights, after which they cost nothing."""
    for name, layer in _tuned_layers(backbone).items():
        layer.weight.addmm_(adapters[f"{name}.up"].float(), adapters[f"{name}.down"].float())


def attach_adapters(backbone: ViT, start: dict[str, Tensor]) -> dict[str, AdaptedLinear]:
    """Give a backbone adapters to train. Without any to start from, they change nothing at first."""
    rng, attached = torch.Generator().manual_seed(0), {}
    for name, layer in _tuned_layers(backbone).items():
        down = torch.randn(RANK, layer.in_features, generator=rng) / layer.in_features**0.5
        pair = start.get(f"{name}.down", down), start.get(f"{name}.up", torch.zeros(layer.out_features, RANK))
        attached[name] = AdaptedLinear(layer, *(part.to(backbone.device, torch.float32, copy=True) for part in pair))
        backbone.set_submodule(name, attached[name])
    return attached


def stored_adapters(attached: dict[str, AdaptedLinear]) -> dict[str, Tensor]:
    """Give what `attach_adapters` returned as a prior holds it."""
    return {
        f"{name}.{part}": getattr(layer, part).detach().to("cpu", copy=True)
        for name, layer in attached.items()
        for part in ("down", "up")
    }


def _tuned_layers(backbone: ViT) -> dict[str, Any]:
    return {
        name: layer
        for index in range(backbone.architecture.depth - TUNED_BLOCKS, backbone.architecture.depth)
        for name, layer in backbone.blocks[index].named_modules(prefix=f"blocks.{index}")
        if isinstance(layer, PackedLinear)
    }
