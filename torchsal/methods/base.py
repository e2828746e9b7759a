"""The three steps of every method: shrink to one working shape, find the object there, and enlarge."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from torchsal.errors import UsageError, require
from torchsal.features.network import Network
from torchsal.methods import checks
from torchsal.methods.compiling import run_compiled
from torchsal.methods.frozen import Frozen
from torchsal.methods.settings import Settings as Settings
from torchsal.ops.confidence import estimate_iou
from torchsal.ops.hints import hinted_window
from torchsal.ops.maps import as_pair
from torchsal.ops.precision import full_precision
from torchsal.ops.refine import guided_upsample
from torchsal.ops.resample import crop, resize, to_bytes, uncrop

Stages = dict[str, Tensor]

# An image whose channels each vary by fewer levels than this shows nothing.
_VISIBLE_RANGE = 2.5 / 255
# Below this many times the working size's pixels, a photo holds no detail that the working size lacks.
_GUIDED_FROM = 3
MOST_GUIDE_PIXELS = 1920 * 1080
"""A map of a few hundred pixels says nothing of edges finer than these."""


class Prediction(NamedTuple):
    """What a method finds in a batch."""

    maps: Any
    """(B, 1, H, W) float32 in [0, 1]; for a list of images, a list of (1, H, W)."""
    confidence: Tensor
    """(B,) estimates of each map's IoU with the truth. It is 0 where nothing was found."""


class Detector(Frozen):
    """A frozen saliency method. A subclass defines `stages`, on square images of the working size."""

    takes: ClassVar[frozenset[str]] = frozenset()
    """Which of `hints` and `labels` the method can use."""
    cpu_chunk: ClassVar[int] = 4
    """On a CPU, more images at once than this outgrow the cache and run slower."""
    follows_edges: ClassVar[bool] = False
    """Whether a large photo's own edges guide the enlarging."""
    calibration: tuple[float, ...] = 0.0, 1.0, 1.0, 0.0, 0.0
    """The weights of `estimate_iou`, from `python -m benchmarks.confidence`."""

    settings: Settings
    network: Network | None

    def __init__(self, settings: Settings, network: Network | None = None) -> None:
        super().__init__()
        self.settings, self.network = settings, network
        self.name = type(self).__name__
        self.check_floats = checks.float_check()
        self.moved()

    def stages(self, images: Tensor, hints: Tensor | None, labels: Tensor | None) -> Stages:
        """Run the method on (B, 3, S, S) RGB in [0, 1], and name its steps.

        The last, "map", is (B, 1, S, S). A step named "chance" serves in its place to judge how sure the method is.
        """
        raise NotImplementedError

    def sharpen(self, scores: Tensor) -> Tensor:
        """Turn the scores of "map", at any size, into saliency in [0, 1]. It may write over them."""
        return scores.clamp_(0, 1)

    def forward(
        self,
        images: Tensor | Sequence[Tensor],
        size: int | Sequence[int] | None = None,
        hints: Tensor | None = None,
        labels: Tensor | None = None,
    ) -> Any:
        """Find the salient object in each image.

        Args:
            images: (B, 3, H, W) RGB, uint8 or floats in [0, 1]; or a list of (3, H, W) images of any sizes.
            size: The height and width of the maps. By default, the images' own.
            hints: (B, 1, h, w) over the whole frame: 1 on the wanted object, -1 off it, 0 elsewhere.
            labels: (B, h, w) superpixels of your own, over the whole frame.

        Returns:
            (B, 1, H, W) float32 in [0, 1]; for a list, a list of (1, H, W).
        """
        return self.predict(images, size, hints, labels).maps

    def predict(
        self,
        images: Tensor | Sequence[Tensor],
        size: int | Sequence[int] | None = None,
        hints: Tensor | None = None,
        labels: Tensor | None = None,
    ) -> Prediction:
        """Do as a call does, and give each map's confidence too."""
        if isinstance(images, Tensor):
            parts, confidence = self._predict([images], size, hints, labels)
            return Prediction(parts[0], confidence)
        require(
            isinstance(images, list | tuple) and all(isinstance(i, Tensor) and i.ndim == 3 for i in images),
            "expected a (B, 3, H, W) tensor or a list of (3, H, W) tensors; torchsal.detect takes paths and arrays",
        )
        if not images:
            return Prediction([], torch.empty(0))
        parts, confidence = self._predict([image[None] for image in images], size, hints, labels)
        return Prediction([part[0] for part in parts], confidence)

    def _predict(
        self, parts: list[Tensor], size: int | Sequence[int] | None, hints: Tensor | None, labels: Tensor | None
    ) -> Prediction:
        """Take one batch, or single photos, through the three steps. A box among the hints is zoomed in on."""
        checked = [self.as_bytes(part) for part in parts]
        parts, verdicts = [part for part, _ in checked], [verdict for _, verdict in checked]
        if labels is not None:
            verdicts.append(self.check_labels(labels.to(parts[0].device)))
        sizes = [(part.shape[2], part.shape[3]) if size is None else as_pair(size) for part in parts]

        def by_part(batch: Tensor) -> Sequence[Tensor]:
            return batch.split(1) if len(parts) > 1 else [batch]

        windows = None
        if hints is not None and labels is None:
            checks.check_hints(hints, parts[0].shape[0] * len(parts))
            hints = hints.detach().to(parts[0].device, torch.float32)
            windows = hinted_window(hints)
            hints = crop(hints, windows, (hints.shape[2], hints.shape[3]), "nearest")
            # At the photo's own size a window is only ever enlarged, so nothing aliases.
            pairs = zip(parts, by_part(windows), strict=True)
            parts = [to_bytes(crop(part / 255, window, (part.shape[2], part.shape[3]))) for part, window in pairs]
        scores, confidence = self.coarse(_joined([self.shrink(part) for part in parts]), hints, labels)
        maps = [self.enlarge(s, z, self.guide(p, z)) for s, z, p in zip(by_part(scores), sizes, parts, strict=True)]
        if windows is not None:
            maps = [uncrop(m, window, z) for m, window, z in zip(maps, by_part(windows), sizes, strict=True)]
        if unread := [verdict for verdict in verdicts if verdict is not None]:
            is_valid = torch.stack(unread).all()
            maps, confidence = [m.where(is_valid, math.nan) for m in maps], confidence.where(is_valid, math.nan)
        return Prediction(maps, confidence)

    def as_bytes(self, images: Tensor, wait: bool = False) -> tuple[Tensor, Tensor | None]:
        """Check a (B, 3, H, W) batch, and bring it to uint8."""
        return checks.as_bytes(images, self.settings, self.check_floats, wait)

    def check_labels(self, labels: Tensor) -> Tensor | None:
        """Refuse superpixels, unless the method uses them."""
        raise UsageError(f"{self.name} uses no superpixels, so it takes no labels")

    def shrink(self, photos: Tensor) -> Tensor:
        """Resize (B, 3, H, W) uint8 to the working size."""
        return resize(photos, (self.settings.working_size,) * 2)

    def guide(self, photos: Tensor, size: tuple[int, int]) -> Tensor | None:
        """Keep as much of (B, 3, H, W) uint8 photos as `enlarge` needs for maps of this size, if anything."""
        pixels = size[0] * size[1]
        if not self.follows_edges or pixels < _GUIDED_FROM * self.settings.working_size**2:
            return None
        scale = min(math.sqrt(MOST_GUIDE_PIXELS / pixels), 1)
        return resize(photos, (max(int(size[0] * scale), 1), max(int(size[1] * scale), 1)))

    def coarse(self, working: Tensor, hints: Tensor | None = None, labels: Tensor | None = None) -> Prediction:
        """Map a uint8 batch of the working size to (B, 1, S, S) scores, ready for `enlarge`."""
        if self.network is not None and (device := self.network.device) != working.device:
            raise UsageError(f"the images are on {working.device} and the model on {device}: use .to()")
        if hints is not None:
            self.require_hints()
            hints = checks.fit_hints(hints, working)
        if labels is not None:
            labels = checks.fit_superpixels(labels, working)
        if torch.compiler.is_compiling():
            return Prediction(*_coarse(self, working, hints, labels))
        if len(working) == 0:
            return Prediction(working[:, :1].float(), working.new_empty(0, dtype=torch.float32))
        step, results = self.cpu_chunk if working.is_cpu else len(working), []
        for start in range(0, len(working), step):
            chunk: Any = [None if b is None else b[start : start + step].contiguous() for b in (working, hints, labels)]
            results.append(run_compiled(_coarse, self, *chunk) if self.settings.compile else _coarse(self, *chunk))
        return Prediction(*map(_joined, zip(*results, strict=True)))

    @full_precision
    def trace(self, working: Tensor, hints: Tensor | None = None, labels: Tensor | None = None) -> Stages:
        """Run `stages` on a uint8 batch of the working size, as every forward pass does. Add "confidence"."""
        with torch.no_grad():
            images = (working.contiguous() / 255).float()
            stages = self.stages(images, hints, labels)
            # Rescaling would turn a flat image's rounding noise into an object.
            visible = (images.amax((2, 3)) - images.amin((2, 3))).amax(1) > _VISIBLE_RANGE
            scores = stages["map"] * visible[:, None, None, None]
            if hints is not None:
                scores = torch.maximum(scores * (1 - hints[:, 1:]), hints[:, :1])
            found = scores.amax((1, 2, 3)) > 0.5
            confidence = estimate_iou(stages.get("chance", scores), self.calibration) * found
            return stages | {"map": scores, "confidence": confidence}

    @full_precision
    def enlarge(self, scores: Tensor, size: tuple[int, int], guide: Tensor | None) -> Tensor:
        """Turn `coarse`'s scores into maps, along the edges of what `guide` gave."""
        if guide is not None:
            scores = guided_upsample(scores, guide.to(scores.device))
        elif size[0] * size[1] < self.settings.working_size**2:
            # In this order, a coarse cell holds the share of it that is object.
            return resize(self.sharpen(scores.clone()), size).clamp_(0, 1)
        enlarged = resize(scores, size)
        return self.sharpen(enlarged.clone() if enlarged is scores else enlarged)

    def require_hints(self) -> None:
        """Refuse hints for a method that cannot use them."""
        require("hints" in self.takes, f"{self.name} does not rank on a graph, so it takes no hints")

    @property
    def precision(self) -> str:
        """The name of the dtype that the network runs in. All else runs in float32 or above."""
        return self.network.precision if self.network else "float32"

    def recipe(self) -> dict[str, Any]:
        """List the options that decide this model's maps, with files named by their content."""
        options = {k: v for k, v in vars(self.settings).items() if k not in ("compile", "mean", "std")}
        return {"method": self.name} | options | ({"weights": self.network.digest} if self.network else {})

    def moved(self) -> None:
        """Take the precision that suits the device."""
        if self.network is not None:
            self.network.set_precision(self.settings.precision, self.settings.compile)


def _coarse(model: Detector, working: Tensor, hints: Tensor | None, labels: Tensor | None) -> tuple[Tensor, Tensor]:
    stages = model.trace(working, hints, labels)
    return stages["map"], stages["confidence"]


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))
