"""Draw the steps of one forward pass, like the paper's Figure 2."""

from collections.abc import Iterator
from typing import Unpack

import torch
from matplotlib.figure import Figure
from torch import Tensor

from torchsal.inference.models import cached_predictor
from torchsal.inference.photos import finish_map, prepare
from torchsal.io.images import ImageLike
from torchsal.methods import Options
from torchsal.methods.base import Stages
from torchsal.ops.pca import pca_lowrank
from torchsal.ops.ranking import rescale
from torchsal.ops.resample import resize
from torchsal.runtime.devices import Device, choose_device, ignoring_default_device

_COLUMNS = 6
_LONGEST_SIDE = 1024
_BORDERS = "top", "bottom", "left", "right"


@ignoring_default_device
def explain(image: ImageLike, method: str | None = None, device: Device = None, **options: Unpack[Options]) -> Figure:
    """Draw how an image's map came about, from the tensors of the forward pass that made it.

    The arguments are those of `detect`. Features with many channels show their first three principal components.

    Example:
        >>> [axes.get_title() for axes in explain("samples/cat.jpg", method="sr").axes]
        ['photo', 'residual', 'result']
    """
    device = choose_device(device)
    predictor = cached_predictor(method, device, options)
    pending = prepare(predictor, image, keep_photo=True)
    prepared, output = pending.prepared, predictor.forward_intermediates(pending.prepared.working[:, :3].to(device))
    guide = None if prepared.guide is None else prepared.guide[:, :3].to(device)
    saliency = finish_map(predictor, pending, predictor.detail(output.scores, prepared.size, guide)[0])
    assert pending.photo is not None
    height, width = prepared.size

    shown = min(height, _LONGEST_SIDE), min(width, _LONGEST_SIDE)
    panels = [
        ("photo", resize(pending.photo.pixels[None], shown)[0, :3].cpu() / 255),
        *_panels(
            {name: stage.cpu() for name, stage in output.intermediates.items()}, prepared.working[0, :3].cpu() / 255
        ),
        ("result", resize(saliency[None, None], shown)[0].cpu()),
    ]
    columns, shape = min(len(panels), _COLUMNS), min(max(height / width, 0.4), 2)
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(2.3 * columns, rows * (2.2 * shape + 0.35)), layout="constrained")
    for place, (title, picture) in enumerate(panels, start=1):
        axes = figure.add_subplot(rows, columns, place)
        pixels = picture.clamp(0, 1).permute(1, 2, 0).numpy()
        axes.imshow(pixels, cmap="gray", vmin=0, vmax=1, extent=(0, 1, 0, shape))
        axes.set_title(title, fontsize=10)
        axes.set_axis_off()
    return figure


def _panels(stages: Stages, working: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Turn each stage, whether (1, N, K) over superpixels or (1, K, h, w), into (1 or 3, h, w) pictures in [0, 1]."""
    superpixels = stages.pop("superpixels", None)
    if superpixels is not None:
        outline = (superpixels[0] != superpixels[0].roll(1, 0)) | (superpixels[0] != superpixels[0].roll(1, 1))
        yield "superpixels", working.masked_fill(outline, 1)
    for name, stage in stages.items():
        if stage.ndim == 3 and superpixels is not None:
            used, places = superpixels[0].unique(return_inverse=True)
            nodes = stage[:, used].float()
        else:
            nodes = stage.flatten(2).mT.float()
            places = torch.arange(nodes.shape[1]).view(stage.shape[2:])
        if name.endswith("border ranks"):
            views = {
                name.replace("border ranks", f"{b} border"): 1 - rescale(nodes)[..., [i]]
                for i, b in enumerate(_BORDERS)
            }
        elif nodes.shape[-1] > 3:
            views = {name: rescale(pca_lowrank(nodes, 3))}
        else:
            views = {name: nodes if name.endswith(("prior", "window", "probability", "refined")) else rescale(nodes)}
        for title, view in views.items():
            yield title, view[0, places, : 3 if view.shape[-1] == 3 else 1].permute(2, 0, 1)
