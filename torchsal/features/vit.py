"""Self-supervised vision transformers, described as data and run through timm's blocks."""

import os
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchsal.features.network import Network, Precision
from torchsal.io.weights import HubModel, fetch, load_weights
from torchsal.runtime.private import PackedLinear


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
    width: int = 384
    heads: int = 6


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
)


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
        from timm.layers import resample_abs_pos_embed  # slow to import, and only these networks need it

        self.architecture, vit = architecture, _unfilled(architecture)
        self.digest = load_weights(vit, path, architecture.name)
        vit.requires_grad_(False)
        self.embed, self.blocks = vit.patch_embed.proj, nn.Sequential(*map(_streamlined, vit.blocks))
        self.class_token = nn.Parameter(torch.cat([t for t in (vit.cls_token, vit.reg_token) if t is not None], dim=1))
        self.positions = nn.ParameterDict()
        # With registers, only the patches have positions.
        unplaced = self.class_token.shape[1] if architecture.registers else 0
        for size in sizes:
            grid = [size // architecture.patch] * 2
            positions = resample_abs_pos_embed(vit.pos_embed, grid, num_prefix_tokens=0 if unplaced else 1)
            self.positions[str(size)] = F.pad(positions, (0, 0, unplaced, 0))
        self._take(vit)
        self.requires_grad_(False)

    def _take(self, vit: Any) -> None:
        """Keep any more layers that a subclass needs."""

    def has_weights(self, digest: str) -> bool:
        """Say whether a digest names these weights. The published ones count as the same in any precision."""
        return digest == self.digest or {digest, self.digest} <= set(self.architecture.digests)

    def set_precision(self, precision: Precision, compiled: bool) -> None:
        """Also choose the attention: in bfloat16, the CPU's fused kernel is slower than plain products."""
        super().set_precision(precision, compiled)
        block: Any
        for block in self.blocks:
            block.attn.fused_attn = not (self.device.type == "cpu" and self.dtype == torch.bfloat16)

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


def _unfilled(architecture: Architecture) -> Any:
    from timm.models.vision_transformer import VisionTransformer

    with torch.device("meta"):
        return VisionTransformer(
            img_size=architecture.trained_size,
            patch_size=architecture.patch,
            embed_dim=architecture.width,
            num_heads=architecture.heads,
            reg_tokens=architecture.registers,
            no_embed_class=architecture.registers > 0,
            init_values=1.0 if architecture.layer_scale else None,
            num_classes=0,
            weight_init="skip",
        )


def _streamlined(block: Any) -> Any:
    """Fold a block's LayerScale and GELU into its linear layers, which saves their passes over the tokens."""
    for scale, layer in (block.ls1, block.attn.proj), (block.ls2, block.mlp.fc2):
        if hasattr(scale, "gamma"):
            layer.weight.mul_(scale.gamma[:, None])
            layer.bias.mul_(scale.gamma)
    block.ls1 = block.ls2 = block.mlp.act = nn.Identity()
    block.attn.qkv, block.attn.proj = PackedLinear(block.attn.qkv), PackedLinear(block.attn.proj)
    block.mlp.fc1, block.mlp.fc2 = PackedLinear(block.mlp.fc1, gelu=True), PackedLinear(block.mlp.fc2)
    return block
