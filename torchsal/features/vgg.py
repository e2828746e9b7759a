"""VGG's features at three depths."""

import os
from typing import Literal

import torch
from torch import Tensor, nn

from torchsal.features.network import Network, Precision
from torchsal.io.weights import HubModel, fetch, read_weights
from torchsal.ops.precision import full_precision
from torchsal.runtime.private import conv_relu, cpu_has_int8_convolution

Backbone = Literal["vgg19", "vgg16"]

# torchvision's name for each layout, and the ReLUs that end its blocks 1, 3 and 4.
_LAYOUTS = {"vgg19": ("E", (3, 17, 26)), "vgg16": ("D", (3, 15, 22))}
_HUB = {
    "vgg19": HubModel("timm/vgg19.tv_in1k", "main"),
    "vgg16": HubModel("timm/vgg16.tv_in1k", "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f"),
}


class VGG(Network):
    """VGG up to the end of its fourth block.

    Args:
        backbone: Which VGG.
        weights: A .pth or .safetensors file with torchvision's names, whole or cut. By default, from the hub.
    """

    def __init__(self, backbone: Backbone = "vgg19", weights: str | os.PathLike[str] | None = None) -> None:
        super().__init__()
        path = fetch(_HUB[backbone]) if weights is None else weights
        from torchvision.models.vgg import cfgs, make_layers  # slow to import, and only this network needs it

        layout, self.taps = _LAYOUTS[backbone]
        with torch.device("meta"):
            self.features = make_layers(cfgs[layout])[: self.taps[-1] + 1]
        shapes = {key: tensor.shape for key, tensor in self.state_dict().items()}
        state, self.digest = read_weights(path, shapes, backbone.upper())
        self.load_state_dict(state, assign=True)
        self.features.to(memory_format=torch.channels_last)
        self.requires_grad_(False)

    def set_precision(self, precision: Precision, compiled: bool) -> None:
        """On CPUs that suit it, run the six widest layers, which take most of the time, in int8."""
        super().set_precision(precision, compiled)
        self.int8 = self.may_use_int8(precision, compiled) and cpu_has_int8_convolution()

    @full_precision
    def forward(self, images: Tensor) -> list[Tensor]:
        """Turn (B, 3, H, W) RGB in [0, 1] into 64, 256 and 512 channels, at 1, 1/4 and 1/8 of that size."""
        activations = self.standardise(images)
        tapped = []
        for index, layer in enumerate(self.features):
            if isinstance(layer, nn.Conv2d):
                activations = conv_relu(layer, activations, self.int8 and layer.in_channels >= 256)
            elif isinstance(layer, nn.MaxPool2d):
                activations = _halve(activations)
            if index in self.taps:
                tapped.append(activations)
        return tapped


def _halve(activations: Tensor) -> Tensor:
    """Take 2 x 2 maxima, without the indices that `max_pool2d` always finds too."""
    rows = torch.maximum(activations[:, :, :-1:2], activations[:, :, 1::2])
    return torch.maximum(rows[..., :-1:2], rows[..., 1::2])
