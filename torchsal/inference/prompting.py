"""Ask about one photo again and again, or about several of its objects apart. What `encode` gave is kept."""

import dataclasses
import functools

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from torchsal.inference.dividing import HALF, covers, divide
from torchsal.inference.hints import Hints
from torchsal.inference.photos import Pending, Predicted, bring_back, finish, predict
from torchsal.inference.predictor import Prediction, Predictor
from torchsal.inference.results import Part, Result
from torchsal.io.depth import Pixels
from torchsal.io.images import Photo
from torchsal.methods.dinov2.network import Features, SaliencyNetwork
from torchsal.ops.hints import split_hints
from torchsal.ops.resample import to_bytes
from torchsal.runtime.devices import working_on

_PARTS_KEPT = 256


class Prompter:
    """One whole photo, and a predictor on a device."""

    def __init__(self, predictor: Predictor, device: torch.device, photo: Photo) -> None:
        self.predictor, self.device, self.photo = predictor, device, photo
        self.whole = predictor.prepare(photo.pixels[None])
        self.working = self.whole.working.to(device)[:, :3]
        self.parts: dict[Hints, Part] = {}

    @functools.cached_property
    def features(self) -> Features | None:
        """Those of the whole frame, if the method can keep any."""
        return self.predictor.encode(self.working)

    def sketch(self, hints: Hints) -> Pixels:
        """Give one object's map over the whole frame at the working size, with no zoom and no finer pass."""
        height, width = self.whole.size
        hints.within(height, width)
        drawn = split_hints(hints.drawn((0, 0, width, height), self.working.shape[-1])).to(self.device)
        output = self.predictor.forward_intermediates(self.working, drawn, features=self.features, crops=False)
        return to_bytes(self.predictor.network.sharpen(output.scores))[0, 0].numpy(force=True)

    def result(self, hints: Hints | None) -> Result:
        """Give the photo's result, as `predict_one` would."""
        if hints is None or hints.objects is None:
            return self._single(hints)
        self.predictor.require_hints()
        parts = [self._apart(own, hints.objects[:i] + hints.objects[i + 1 :]) for i, own in enumerate(hints.objects)]
        parts = [part._replace(levels=part.levels.copy()) for part in parts]
        levels = np.zeros(self.whole.size, np.uint8)
        for (left, top, right, bottom), own, *_ in parts:
            np.maximum(levels[top:bottom, left:right], own, out=levels[top:bottom, left:right])
        divide(parts, self.whole.size, self._rank)
        areas = [int(part.levels.sum()) + 1 for part in parts]
        confidence = float(np.average([part.confidence for part in parts], weights=areas)) if parts else 0.0
        refiner, anchors = (
            getattr(self.predictor.network, "refiner", None),
            (p for part in parts if part.is_clicked for p in part.anchors),
        )
        return Result(Image.fromarray(levels), confidence, self.photo, tuple(anchors), refiner, tuple(parts))

    def _apart(self, own: Hints, others: tuple[Hints, ...]) -> Part:
        """Find one object. If it takes in another's click, it is asked for again with that as a negative one."""
        part = self._part(own)
        if part.levels.max() <= HALF:
            # The box holds nothing that stands out, but the user says that there is an object.
            part = self._part(own := dataclasses.replace(own, clicks=(*own.clicks, (*part.anchors[0], True))))
        taken = tuple((x, y, False) for other in others for x, y in other.positive_clicks if covers(part, x, y))
        return self._part(dataclasses.replace(own, clicks=own.clicks + taken)) if taken else part

    def _rank(self, seeds: Tensor) -> Tensor | None:
        if self.features is None or not isinstance(self.predictor.network, SaliencyNetwork):
            return None
        return self.predictor.network.divide(self.features, seeds.to(self.device))

    def _part(self, hints: Hints) -> Part:
        if hints not in self.parts:
            result, (left, top, right, bottom) = self._single(hints), hints.within(*self.whole.size)
            anchors = hints.positive_clicks or (((left + right) // 2, (top + bottom) // 2),)
            x, y = map(int, anchors[0])
            x0, y0, x1, y1 = result.levels.getbbox() or (x, y, x, y)
            box = min(x0, x), min(y0, y), max(x1, x + 1), max(y1, y + 1)
            if len(self.parts) >= _PARTS_KEPT:
                del self.parts[next(iter(self.parts))]
            self.parts[hints] = Part(
                box, np.array(result.levels.crop(box)), result.confidence, anchors, bool(result.clicks)
            )
        return self.parts[hints]

    def _single(self, hints: Hints | None) -> Result:
        clicks, (height, width) = hints.positive_clicks if hints else (), self.whole.size
        if hints is not None and hints.window(height, width) != (0, 0, width, height):
            pending = Pending(
                self.predictor.prepare(self.photo.pixels[None], hints), self.photo.alpha, self.photo, clicks
            )
            return finish(self.predictor, pending, *predict(self.predictor, self.device, [pending])())
        prepared = self.whole._replace(box=hints.within(height, width)) if hints else self.whole
        pending = Pending(prepared, self.photo.alpha, self.photo, clicks)
        return finish(self.predictor, pending, self._on_whole_frame(pending, hints))

    def _on_whole_frame(self, pending: Pending, hints: Hints | None) -> Predicted:
        (height, width), drawn = self.whole.size, None
        if hints is not None:
            self.predictor.require_hints()
            drawn = split_hints(hints.drawn((0, 0, width, height), self.working.shape[-1])).to(self.device)
        with working_on(self.device):
            crops = self.predictor.takes_crop_pass(bool(pending.clicks))
            output = self.predictor.forward_intermediates(self.working, drawn, features=self.features, crops=crops)
            return bring_back(self.predictor, [pending], Prediction(output.scores, output.confidence))()[0]
