"""A global pass finds the object, and a crop pass on its window outlines it."""

import torch
from torch import Tensor

from torchsal.methods.base import Output
from torchsal.methods.dinov2.network import Features, SaliencyNetwork
from torchsal.ops.hints import Prompts, keep_clicked
from torchsal.ops.resample import crop, enclose, feathered, inside, pool_to, resize, uncrop, widen, window_around

# These were tuned on the three tuning sets.
TEMPERATURE = 2.0
"""It undoes the overconfidence that fitting for IoU gives the head."""
WINDOW_RAMP = 0.25, 0.1
"""The window holds all that has this share of the highest probability. Over the ramp's width, no side can jump."""
WINDOW_MARGIN = 0.1, 0.04
"""On each side: a share of the object's extent, and one of the frame."""
SMALLEST_WINDOW = 0.25
NEAR_CLICK = 0.5
"""A negative click is near if it is within this share of the window's extent."""
GLOBAL_SHARE = 0.1, 0.4
"""The global pass's part in the crop's logits, where the window is a point and where it is the whole frame."""
FEATHER = 0.05
"""Over this share of the window, its result fades into the global one, so that its edge cuts nothing."""


def with_crop_pass(network: SaliencyNetwork, features: Features, images: Tensor, hints: Tensor | None) -> Output:
    """Do as the network does, and lay a second pass on the object's window over the result."""
    logits = network.logits(features, hints)
    frame, cells = (images.shape[2], images.shape[3]), (logits.shape[2], logits.shape[3])
    probs, scores = logits.sigmoid(), network.refine(features, logits)

    tempered = (logits / TEMPERATURE).sigmoid()
    window = choose_window(tempered) if hints is None else _hinted_window(tempered, hints)
    extent = (window[:, 2:] - window[:, :2]).mean(1)[:, None, None, None]
    global_share = GLOBAL_SHARE[0] + (GLOBAL_SHARE[1] - GLOBAL_SHARE[0]) * extent
    # Mirrored, the crop pass makes other mistakes than the global one, even where the window is the whole frame.
    mirrored = torch.stack([window[:, side] for side in (2, 1, 0, 3)], dim=1)
    zoomed, zoomed_hints = (
        crop(images, mirrored, frame),
        None if hints is None else crop(hints, mirrored, frame, "nearest"),
    )
    crop_features = network.encode(zoomed, network.crop_size)
    crop_logits = network.logits(crop_features, zoomed_hints, (crop(logits, mirrored, cells), global_share))
    if features.steadied is not None:
        # What the other frames say must outlast this pass, which sees only its own.
        change = logits - network.logits(features._replace(steadied=None))
        change = crop(change, mirrored, (crop_logits.shape[2], crop_logits.shape[3]))
        crop_logits = crop_logits + (1 - global_share) * change

    # A batch that cannot be split by its hints takes this pass whole, and only some of it wants the result.
    is_wanted = 1.0 if hints is None or network.always_crops else Prompts.of(hints).has_click

    def overlay(under: Tensor, over: Tensor, size: tuple[int, int]) -> Tensor:
        return torch.lerp(
            resize(under, size), uncrop(over.flip(-1), window, size), feathered(window, size, FEATHER) * is_wanted
        )

    steps = network.name_steps(features) | {"probability": probs, "refined": scores}
    steps = {f"global: {name}": step for name, step in steps.items()}
    probs = overlay(probs, crop_logits.sigmoid(), cells)
    scores = overlay(scores, network.refine(crop_features, crop_logits), frame)
    steps |= {"window": zoomed.flip(-1), "probability": probs, "refined": scores}
    return network.judged(scores, probs, steps)


def choose_window(probs: Tensor) -> Tensor:
    """Box all that (B, 1, h, w) probabilities hold possible, with a margin, inside the frame."""
    share = probs / probs.amax((2, 3), keepdim=True).clamp(min=1e-6)
    possible = ((share - WINDOW_RAMP[0]) / WINDOW_RAMP[1]).clamp(0, 1)
    return window_around(enclose(possible), *WINDOW_MARGIN, SMALLEST_WINDOW)


def _hinted_window(probs: Tensor, hints: Tensor) -> Tensor:
    """Box what was clicked, and the negative clicks near it: a crop pass that missed those would undo them."""
    probs, size = keep_clicked(probs, hints), (probs.shape[2], probs.shape[3])
    near = inside(widen(choose_window(probs), NEAR_CLICK), size)
    return choose_window(torch.maximum(probs, near * pool_to(Prompts.of(hints).clicks[:, 1:], size)))
