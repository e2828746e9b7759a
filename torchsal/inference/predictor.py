"""The one way from pixels to maps, for tensors and for files: `prepare`, `run`, `detail` and `enlarge`."""

import functools
import importlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchsal.errors import UsageError, require
from torchsal.inference import checks
from torchsal.inference.compiling import run_compiled
from torchsal.inference.crop_pass import with_crop_pass
from torchsal.inference.hints import Box, Hints
from torchsal.methods.base import Detector, Output
from torchsal.methods.dinov2.network import Features, SaliencyNetwork
from torchsal.methods.dinov2.refining import Refining
from torchsal.ops.hints import hinted_window, keep_clicked, split_hints
from torchsal.ops.maps import as_pair
from torchsal.ops.precision import full_precision
from torchsal.ops.resample import crop, pool_to, resize, resize_nearest, to_bytes, uncrop

Size = tuple[int, int]

_VISIBLE_RANGE = 2.5 / 255
"""An image whose channels each vary by less than this shows nothing."""
_GUIDED_FROM = 3
"""Below this many times the working size's pixels, a photo holds no detail that the working size lacks."""
_OVERSAMPLING, _GUIDE_SLACK = 1.2, 0.9
"""A JPEG is decoded at no less than this many times the working size, or the size of its guide."""
_GUIDES_AT_ONCE = {"cpu": 1}
"""More would outgrow a CPU's cache. Any other device takes 16, which need about 1 GB."""


class Prediction(NamedTuple):
    """What a method finds in a batch."""

    maps: Any
    """(B, 1, H, W) float32 in [0, 1]; for a list of images, a list of (1, H, W)."""
    confidence: Tensor
    """(B,) estimates of each map's IoU with the truth. It is 0 where nothing was found."""


class Prepared(NamedTuple):
    """Photos of one size that are ready for the network, with as little of them as their maps need."""

    size: Size
    """That of the maps."""
    working: Tensor
    hints: Tensor | None
    guide: Tensor | None
    window: Box | Tensor | None
    """The part that the network sees: pixels that the host knows, or (B, 4) fractions on a device."""
    box: Box | None
    """The part of such pixels that the object may lie in."""

    @property
    def seen(self) -> Size:
        """The size that the scores are enlarged to."""
        if not isinstance(self.window, tuple):
            return self.size
        left, top, right, bottom = self.window
        return bottom - top, right - left


class Predictor(nn.Module):
    """Drives a method's network: resizing, windows, prompts, the crop pass, batching and compiling."""

    def __init__(self, name: str, network: Detector) -> None:
        super().__init__()
        self.name, self.network, self.settings, self.takes = name, network, network.settings, network.takes
        self.input_checks = checks.InputChecks(self.settings)
        if network.uses_lab:
            # Its import makes tensors, which must not happen in a pass that is being traced or recorded.
            importlib.import_module("kornia.color")

    def move(self, device: torch.device) -> Self:
        """Go to a device, and take the precision that suits it."""
        if device.type == "mps" and not isinstance(self.network, Refining):
            cause = "ranks in float64, which MPS lacks" if self.takes else "is quick on a CPU, and unchecked on MPS"
            raise UsageError(f"{self.name} {cause}: use a dinov2 method, or the device cpu")
        # Weights made under inference mode could never again be moved or reloaded outside it.
        with torch.inference_mode(False):
            self.to(device)
            self.network.set_precision(device)
        return self

    @property
    def precision(self) -> str:
        """The name of the dtype that the backbone runs in. All else runs in float32 or above."""
        return self.network.backbone.precision if self.network.backbone else "float32"

    def recipe(self) -> dict[str, Any]:
        """List all that decides the maps, but for the code."""
        return {"method": self.name} | self.network.recipe()

    def require_hints(self) -> None:
        """Refuse hints for a method that cannot use them."""
        require("hints" in self.takes, f"{self.name} does not rank on a graph, so it takes no hints")

    def predict(
        self,
        images: Tensor | Sequence[Tensor],
        size: int | Sequence[int] | None = None,
        hints: Tensor | None = None,
        labels: Tensor | None = None,
    ) -> Prediction:
        """Take a batch, or a list of images, through all three steps. `Model.forward` gives the arguments."""
        if not (parts := checks.as_batches(images)):
            return Prediction([], torch.empty(0))
        checked = [self.input_checks.as_bytes(part) for part in parts]
        verdicts, count = [verdict for _, verdict in checked], parts[0].shape[0] * len(parts)
        if hints is not None:
            checks.check_hints(hints, count)
            hints = hints.detach().float().nan_to_num()
        if labels is not None:
            require("labels" in self.takes, f"{self.name} uses no superpixels, so it takes no labels")
            verdicts.append(self.input_checks.check_labels(labels := labels.to(parts[0].device), count))
            labels = resize_nearest(labels[:, None].float(), (self.settings.working_size,) * 2)[:, 0]

        def by_part(batch: Any) -> Sequence[Any]:
            return batch.split(1) if len(parts) > 1 and batch is not None else [batch] * len(parts)

        # The user's superpixels cover the whole frame, so with those a box is not zoomed in on.
        batch = [
            self.prepare(photos, part_hints, None if size is None else as_pair(size), zoom=labels is None)
            for (photos, _), part_hints in zip(checked, by_part(hints), strict=True)
        ]
        hints = None if hints is None else _joined([prepared.hints for prepared in batch])
        scores, confidence = self.run(_joined([prepared.working for prepared in batch]), hints, labels)
        maps = [self.finish(prepared, part) for prepared, part in zip(batch, by_part(scores), strict=True)]
        if unread := [verdict for verdict in verdicts if verdict is not None]:
            is_valid = torch.stack(unread).all()
            maps, confidence = [part.where(is_valid, math.nan) for part in maps], confidence.where(is_valid, math.nan)
        return Prediction(maps[0] if isinstance(images, Tensor) else [part[0] for part in maps], confidence)

    def shrink(self, photos: Tensor) -> Tensor:
        """Resize (B, 3, H, W) uint8 to the working size."""
        return resize(photos, (self.settings.working_size,) * 2)

    def prepare(
        self, photos: Tensor, hints: Hints | Tensor | None = None, size: Size | None = None, zoom: bool = True
    ) -> Prepared:
        """Shrink (B, 3, H, W) uint8 photos, or the window around a box among their hints."""
        frame, side = (photos.shape[2], photos.shape[3]), self.settings.working_size
        size = seen = size or frame
        window: Box | Tensor | None = None
        box = None
        if isinstance(hints, Hints):
            box, (left, top, right, bottom) = hints.within(*frame), (window := hints.window(*frame))
            photos, seen, hints = (
                photos[..., top:bottom, left:right],
                (bottom - top, right - left),
                hints.drawn(window, side),
            )
        elif hints is not None and zoom:
            window = hinted_window(hints)
            hints, window = crop(hints, window, (hints.shape[2], hints.shape[3]), "nearest"), window.to(photos.device)
            # At the photo's own size a window is only ever enlarged, so nothing aliases.
            photos = to_bytes(crop(photos / 255, window, frame))
        if hints is not None:
            self.require_hints()
            hints = pool_to(split_hints(hints), (side, side))
        return Prepared(size, self.shrink(photos), hints, self._guide(photos, seen), window, box)

    def run(self, working: Tensor, hints: Tensor | None = None, labels: Tensor | None = None) -> Prediction:
        """Map a prepared batch to (B, 1, S, S) scores. With hints on the host, an image pays only for its own."""
        if (backbone := self.network.backbone) is not None and backbone.device != working.device:
            raise UsageError(f"the images are on {working.device} and the model on {backbone.device}: use .to()")
        if torch.compiler.is_compiling():
            hints = None if hints is None else hints.to(working.device)
            return Prediction(*_scores(self, (working, hints, labels), hints is not None))
        if len(working) == 0:
            return Prediction(working[:, :1].float(), working.new_empty(0, dtype=torch.float32))
        needs = [(hints is not None,) * 2] * len(working)
        if hints is not None and hints.is_cpu:
            needs = [(max(peaks) > 0, peaks[0] > 0) for peaks in hints.amax((2, 3)).tolist()]
        order, results = [], []
        for has_hints, has_click in dict.fromkeys(needs):
            group = [index for index, need in enumerate(needs) if need == (has_hints, has_click)]
            step = self.network.cpu_chunk if working.is_cpu else len(group)
            for rows in (group[start : start + step] for start in range(0, len(group), step)):
                given = working, hints if has_hints else None, labels
                chunk: Any = [None if batch is None else take_rows(batch, rows).to(working.device) for batch in given]
                run = functools.partial(run_compiled, _scores) if self.settings.compile else _scores
                results.append(run(self, chunk, has_click))
            order += group
        inverse = sorted(range(len(order)), key=order.__getitem__)
        return Prediction(*(take_rows(_joined(parts), inverse) for parts in zip(*results, strict=True)))

    def takes_crop_pass(self, has_click: bool) -> bool:
        """Whoever clicks wants the best answer, and so gets a crop pass."""
        return isinstance(self.network, SaliencyNetwork) and (has_click or self.network.always_crops)

    @full_precision
    def encode(self, working: Tensor) -> Features | None:
        """Give the part of a pass that no hint changes, if the network has one."""
        if not isinstance(self.network, SaliencyNetwork):
            return None
        with torch.no_grad():
            return self.network.encode((working.contiguous() / 255).float())

    @full_precision
    def forward_intermediates(
        self,
        working: Tensor,
        hints: Tensor | None = None,
        labels: Tensor | None = None,
        crops: bool | None = None,
        features: Features | None = None,
    ) -> Output:
        """Run the network on a prepared batch.

        Args:
            working: The images, like the hints and the labels.
            crops: Whether a `dinov2` method takes the crop pass. By default, as it does with no click.
            features: What `encode` gave for these images, if that was kept.
        """
        with torch.no_grad():
            network, images = self.network, (working.contiguous() / 255).float()
            if not isinstance(network, SaliencyNetwork):
                output = network(images, hints, labels)
            elif network.always_crops if crops is None else crops:
                output = with_crop_pass(network, features or network.encode(images), images, hints)
            else:
                output = network.from_features(features or network.encode(images), hints)
            scores = output.scores if hints is None else keep_clicked(output.scores, hints)
            # Rescaling would turn a flat image's rounding noise into an object.
            is_visible = (images.amax((2, 3)) - images.amin((2, 3))).amax(1) > _VISIBLE_RANGE
            scores = resize(scores, (images.shape[2], images.shape[3])) * is_visible[:, None, None, None]
            if hints is not None:
                scores = torch.maximum(scores * (1 - hints[:, 1:]), hints[:, :1])
            return output._replace(scores=scores, confidence=output.confidence * (scores.amax((1, 2, 3)) > 0.5))

    def finish(self, prepared: Prepared, scores: Tensor) -> Tensor:
        """Turn (B, 1, S, S) scores into maps of their photos' whole frames."""
        if not torch.compiler.is_compiling() and len(scores) == 0:
            return scores.new_empty(0, 1, *prepared.size)
        return self.enlarge(prepared, self.detail(scores, prepared.seen, prepared.guide))

    @full_precision
    def detail(self, scores: Tensor, size: Size, guide: Tensor | None) -> Tensor:
        """Do all that is learned or filtered on the way to maps of a size: follow a guide's edges, if there is one."""
        if guide is None:
            return self.network.sharpen(scores.clone()) if self.sharpens_first(size) else scores
        if torch.compiler.is_compiling():
            return self.network.upsample(scores, guide)
        step = _GUIDES_AT_ONCE.get(scores.device.type, 16)
        return _joined(
            [self.network.upsample(*pair) for pair in zip(scores.split(step), guide.split(step), strict=True)]
        )

    @full_precision
    def enlarge(self, prepared: Prepared, details: Tensor) -> Tensor:
        """Resize what `detail` gave, and place it in the photos' frames."""
        (height, width), window, maps = prepared.size, prepared.window, resize(details, prepared.seen)
        maps = maps.clone() if maps is details else maps
        maps = maps.clamp_(0, 1) if self.sharpens_first(prepared.seen) else self.network.sharpen(maps)
        if not isinstance(window, tuple) or prepared.box is None or prepared.box == (0, 0, width, height):
            return uncrop(maps, window, prepared.size) if isinstance(window, Tensor) else maps
        (left, top, _, _), (x0, y0, x1, y1) = window, prepared.box
        return F.pad(maps[..., y0 - top : y1 - top, x0 - left : x1 - left], (x0, width - x1, y0, height - y1))

    def sharpens_first(self, size: Size) -> bool:
        """Say whether scores are sharpened before they shrink, so that a pixel holds the share of it that is object."""
        return size[0] * size[1] < self.settings.working_size**2

    def spare_scale(self, size: Size) -> float:
        """Say how many times smaller along each side a photo could be, and still give its map."""
        if self.is_large(size) and (guide := self.network.guide_size(size)):
            return min(size[0] / guide[0], size[1] / guide[1]) / _GUIDE_SLACK
        return min(size) / (self.settings.working_size * _OVERSAMPLING)

    def is_large(self, size: Sequence[int]) -> bool:
        """Say whether maps of this size can show more than the working size does."""
        return size[0] * size[1] >= _GUIDED_FROM * self.settings.working_size**2

    def _guide(self, photos: Tensor, size: Size) -> Tensor | None:
        """Keep as much of the photos as `enlarge` needs for maps of this size, if anything."""
        guide_size = self.network.guide_size(size) if self.is_large(size) else None
        return None if guide_size is None else resize(photos, guide_size)


def _scores(predictor: Predictor, batches: Sequence[Any], has_click: bool) -> Sequence[Tensor]:
    working, hints, labels = batches
    output = predictor.forward_intermediates(working, hints, labels, predictor.takes_crop_pass(has_click))
    return output.scores, output.confidence


def take_rows(batch: Tensor, rows: list[int]) -> Tensor:
    """Take some rows. A tensor of indices would have to be copied to the device."""
    is_run = rows == list(range(rows[0], rows[-1] + 1))
    return batch[rows[0] : rows[-1] + 1] if is_run else torch.stack([batch[row] for row in rows])


def _joined(parts: Sequence[Any]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))
