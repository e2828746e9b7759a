"""Self-supervised vision transformers, each described as data."""

import dataclasses
import os
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchsal.features.network import Network
from torchsal.io.weights import HubModel, fetch, read_weights
from torchsal.runtime.devices import without_weights
from torchsal.runtime.private import PackedLinear

_NORM_EPSILON = 1e-6
_LAYER_SCALES = {"attn.proj": "ls1.gamma", "mlp.fc2": "ls2.gamma"}


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """All that tells one transformer from another."""

    name: str
    hub: HubModel
    digests: tuple[str, ...]
    """Those of the published weights: as they are, and rounded to float16 and to bfloat16."""
    patch: int
    trained_size: int
    registers: int = 0
    layer_scale: bool = False
    final_norm: bool = False
    """Whether its tokens are used, which pass through a last norm. Keys do not."""
    width: int = 384
    heads: int = 6
    depth: int = 12


DINO = Architecture(
    name="DINO ViT-S/16",
    hub=HubModel("timm/vit_small_patch16_224.dino", "10e440b8a34dfd657a90f2fcaa988c6b6a2f0da4"),
    digests=("1bb764cd2f994ab3", "635e51f0be6a0676", "b27fcc4aa47f3585"),
    patch=16,
    trained_size=224,
)
DINOV2 = Architecture(
    name="DINOv2 ViT-S/14 with registers",
    hub=HubModel("timm/vit_small_patch14_reg4_dinov2.lvd142m", "c04b5193082a8d5b0c4856c7937384a48136c5de"),
    digests=("b75e23e471075f81", "6213ea4ee3673b0d", "11e1325a71eb0cd3"),
    patch=14,
    trained_size=518,
    registers=4,
    layer_scale=True,
    final_norm=True,
)
DINOV2_BASE = dataclasses.replace(
    DINOV2,
    name="DINOv2 ViT-B/14 with registers",
    hub=HubModel("timm/vit_base_patch14_reg4_dinov2.lvd142m", "3b06466a5548c52b8b98822e1390987695fcbf82"),
    digests=(),
    width=768,
    heads=12,
)
DINOV2_BACKBONES = {architecture.hub.repository: architecture for architecture in (DINOV2, DINOV2_BASE)}
"""What a prior of the `dinov2` methods may name."""


class Block(nn.Module):
    """A pre-norm transformer block, with timm's names. Importing timm would take longer than a photo does."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1 = nn.LayerNorm(width, _NORM_EPSILON)
        self.attn = nn.ModuleDict({"qkv": PackedLinear(width, 3 * width), "proj": PackedLinear(width, width)})
        self.norm2 = nn.LayerNorm(width, _NORM_EPSILON)
        self.mlp = nn.ModuleDict(
            {"fc1": PackedLinear(width, 4 * width, gelu=True), "fc2": PackedLinear(4 * width, width)}
        )

    def forward(self, tokens: Tensor) -> Tensor:
        """Update (B, T, C) tokens."""
        query, key, value = (
            self.attn["qkv"](self.norm1(tokens)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        tokens = tokens + self.attn["proj"](attend(query, key, value).transpose(1, 2).flatten(2))
        return tokens + self.mlp["fc2"](self.mlp["fc1"](self.norm2(tokens)))


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Do scaled dot-product attention. In bfloat16, the CPU's fused kernel is slower than the plain products."""
    if query.is_cpu and query.dtype == torch.bfloat16:
        return ((query * query.shape[-1] ** -0.5) @ key.mT).softmax(-1) @ value
    return F.scaled_dot_product_attention(query, key, value)


class ViT(Network):
    """A frozen transformer that runs only as deep as it is asked to.

    Args:
        architecture: Which one.
        sizes: The sides of the square images that it will be given, in multiples of its patch.
        weights: A .pth or .safetensors file with timm's names. By default, from the hub.
    """

    def __init__(
        self, architecture: Architecture, sizes: tuple[int, ...], weights: str | os.PathLike[str] | None = None
    ) -> None:
        super().__init__()
        path = fetch(architecture.hub) if weights is None else weights
        self.architecture, width, patch = architecture, architecture.width, architecture.patch
        with without_weights():
            self.embed = nn.Conv2d(3, width, patch, patch)
            self.blocks = nn.Sequential(*(Block(width, architecture.heads) for _ in range(architecture.depth)))
            self.norm = nn.LayerNorm(width, _NORM_EPSILON) if architecture.final_norm else nn.Identity()
        state, self.digest = read_weights(path, _checkpoint_shapes(architecture, self.blocks[0]), architecture.name)
        _fold_layer_scales(state)
        state |= {f"embed.{name}": state[f"patch_embed.proj.{name}"] for name in ("weight", "bias")}
        self.load_state_dict({name: state[name] for name in self.state_dict()}, assign=True)
        self.class_token = nn.Parameter(
            torch.cat([state[key] for key in ("cls_token", "reg_token") if key in state], 1)
        )
        self.positions = nn.ParameterDict({str(size): self._positions(state["pos_embed"], size) for size in sizes})
        self.requires_grad_(False)

    def _positions(self, trained: Tensor, size: int) -> Tensor:
        """Resample the position embedding to a size of image. Tokens that were trained with none get zeros."""
        trained_side, side = (pixels // self.architecture.patch for pixels in (self.architecture.trained_size, size))
        grid = trained[:, -(trained_side**2) :].mT.unflatten(2, (trained_side, trained_side))
        grid = F.interpolate(grid, (side, side), mode="bicubic", antialias=True)
        positions = torch.cat([trained[:, : -(trained_side**2)], grid.flatten(2).mT], dim=1)
        return F.pad(positions, (0, 0, self.class_token.shape[1] + side**2 - positions.shape[1], 0))

    def has_weights(self, digest: str) -> bool:
        """Say whether a digest names these weights. The published ones count as the same in any precision."""
        return digest == self.digest or {digest, self.digest} <= set(self.architecture.digests)

    def states(self, images: Tensor, depth: int) -> list[Tensor]:
        """Give the (B, T, C) tokens of (B, 3, S, S) RGB in [0, 1], after 0, 1, ... `depth` blocks."""
        patch = self.architecture.patch
        # Patches do not overlap, so their convolution is a plain matrix product, which is faster.
        patches = self.standardise(images).unfold(2, patch, patch).unfold(3, patch, patch).permute(0, 2, 3, 1, 4, 5)
        tokens = F.linear(patches.flatten(3).flatten(1, 2), self.embed.weight.flatten(1), self.embed.bias)
        tokens = torch.cat([self.class_token.expand(tokens.shape[0], -1, -1), tokens], dim=1)
        states = [tokens + self.positions[str(int(images.shape[-1]))]]
        for index in range(depth):
            states.append(self.blocks[index](states[-1]))
        return states

    def patches(self, tokens: Tensor) -> Tensor:
        """Leave out the class token and the registers."""
        return tokens[:, self.class_token.shape[1] :]

    def keys(self, states: list[Tensor], block: int) -> Tensor:
        """Give the (B, T, C) keys of a block, counted from 1."""
        tokens, weights, biases = self._before_attention(states, block)
        return F.linear(tokens, weights[1], biases[1])

    def attention(self, states: list[Tensor], blocks: tuple[int, ...]) -> Tensor:
        """Give the class token's (B, T, heads x blocks) float32 logits of attention, each up to a constant."""
        heads, logits = self.architecture.heads, []
        for block in blocks:
            tokens, weights, biases = self._before_attention(states, block)
            query = F.linear(tokens[:, 0], weights[0], biases[0]).unflatten(1, (heads, -1)).transpose(0, 1)
            # Taking one query back through the keys' layer spares taking every token forward through it.
            logits.append(tokens @ (query @ weights[1].unflatten(0, (heads, -1))).permute(1, 2, 0))
        return torch.cat(logits, dim=-1).float() * (self.architecture.width / heads) ** -0.5

    def _before_attention(self, states: list[Tensor], block: int) -> tuple[Tensor, Any, Any]:
        """Give a block's normed tokens, and the weights and biases of its queries, keys and values."""
        layers: Any = self.blocks[block - 1]
        return layers.norm1(states[block - 1]), layers.attn.qkv.weight.chunk(3), layers.attn.qkv.bias.chunk(3)


def _checkpoint_shapes(architecture: Architecture, block: nn.Module) -> dict[str, tuple[int, ...]]:
    """List a timm checkpoint's tensors, in the order that digests take them in."""
    width, patch, registers = architecture.width, architecture.patch, architecture.registers
    shapes: dict[str, tuple[int, ...]] = {"cls_token": (1, 1, width)}
    if registers:
        shapes["reg_token"] = 1, registers, width
    # With registers, only the patches have positions.
    shapes["pos_embed"] = 1, (architecture.trained_size // patch) ** 2 + (not registers), width
    shapes |= {"patch_embed.proj.weight": (width, 3, patch, patch), "patch_embed.proj.bias": (width,)}
    for index in range(architecture.depth):
        for name, tensor in block.state_dict().items():
            shapes[f"blocks.{index}.{name}"] = tuple(tensor.shape)
            if architecture.layer_scale and (scale := _LAYER_SCALES.get(name.removesuffix(".bias"))):
                shapes[f"blocks.{index}.{scale}"] = (width,)
    return shapes | {"norm.weight": (width,), "norm.bias": (width,)}


def _fold_layer_scales(state: dict[str, Tensor]) -> None:
    """Multiply each LayerScale into the linear layer before it, which saves its pass over the tokens."""
    for layer, scale in _LAYER_SCALES.items():
        for block in (key.removesuffix(scale) for key in state if key.endswith(scale)):
            state[f"{block}{layer}.weight"].mul_(state[block + scale][:, None])
            state[f"{block}{layer}.bias"].mul_(state[block + scale])
