"""Patches as DINO (Caron et al., 2021) and DINOv2 (Oquab et al., 2024) describe them."""

import os

import torch
import torch.nn.functional as F
from torch import Tensor

from torchsal.features.network import Precision
from torchsal.features.vit import DINO, DINOV2, Architecture, ViT
from torchsal.ops.precision import full_precision
from torchsal.runtime.private import PackedLinear, cpu_has_int8_linear


class DinoKeys(ViT):
    """The keys of DINO ViT-S/16. The arguments are those of `ViT`."""

    def __init__(self, sizes: tuple[int, ...] = (224,), weights: str | os.PathLike[str] | None = None) -> None:
        super().__init__(DINO, sizes, weights)

    @full_precision
    def forward(self, images: Tensor, depths: tuple[int, ...] = (12,)) -> tuple[Tensor, Tensor]:
        """Describe each patch of (B, 3, S, S) RGB in [0, 1].

        Args:
            images: Square, of one of the network's sizes.
            depths: The blocks whose keys to take, counted from 1.

        Returns:
            (B, N, 384 x len(depths)) float32 keys, each block's of unit length, and the class token's attention to
            each patch in the deepest of those blocks, (B, N, 1), as a mean over the heads.
        """
        states = self.states(images, max(depths) - 1)
        keys = [F.normalize(self.patches(self.keys(states, depth)).float(), dim=-1) for depth in depths]
        attention = self.attention(states, (max(depths),)).softmax(1).mean(-1, keepdim=True)
        return torch.cat(keys, dim=-1), self.patches(attention)


class DinoV2Tokens(ViT):
    """The tokens of a DINOv2, by default ViT-S/14 with registers. The arguments are those of `ViT`."""

    def __init__(
        self,
        sizes: tuple[int, ...] = (280,),
        weights: str | os.PathLike[str] | None = None,
        architecture: Architecture = DINOV2,
    ) -> None:
        super().__init__(architecture, sizes, weights)

    def set_precision(self, precision: Precision, compiled: bool) -> None:
        """On CPUs without bfloat16, run the blocks' linear layers in int8. With it, they would gain nothing."""
        super().set_precision(precision, compiled)
        self.int8 = self.may_use_int8(precision, compiled) and self.dtype == torch.float32 and cpu_has_int8_linear()
        # The first block would cause a quarter of all the error.
        for layer in self.blocks[1:].modules():
            if isinstance(layer, PackedLinear):
                layer.int8 = self.int8

    @full_precision
    def forward(
        self, images: Tensor, depths: tuple[int, ...] = (12,), attending: tuple[int, ...] = (12,)
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Describe each patch of (B, 3, S, S) RGB in [0, 1].

        Args:
            images: Square, of one of the network's sizes.
            depths: The blocks whose outputs to take, counted from 1.
            attending: The blocks whose attention to take.

        Returns:
            In float32 and through the final norm, the patches, (B, N, len(depths), C), and the last of those
            blocks' class token, (B, 1, C). Then each head's attention from the class token to the patches,
            (B, N, heads x len(attending)), which sums to 1 over them.
        """
        states = self.states(images, max(depths + attending))
        tokens = self.norm(torch.stack([states[depth] for depth in depths], dim=2)).float()
        return self.patches(tokens), tokens[:, :1, -1], self.patches(self.attention(states, attending)).softmax(1)
