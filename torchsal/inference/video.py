"""Take a clip's frames through a predictor. Memory does not grow with the clip's length."""

import contextlib
import itertools
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torchsal.errors import UsageError, require
from torchsal.inference.following import Follower, restricted
from torchsal.inference.hints import Hints
from torchsal.inference.photos import Pending, Predicted, as_photo, bring_back, predict, prepare, send_rgb
from torchsal.inference.predictor import Prediction, Predictor
from torchsal.inference.prompting import Prompter
from torchsal.inference.steadying import Steadier
from torchsal.io.images import ImageLike, Photo
from torchsal.methods.dinov2.network import Features, SaliencyNetwork
from torchsal.runtime.devices import working_on
from torchsal.runtime.threads import Workers

FRAMES_AT_ONCE = 4
"""The same on any device, since it decides how far each frame sees ahead."""
_MASK_SIDE = 240

Picture = ImageLike | Photo


class Choice(NamedTuple):
    """The hints on one frame, which choose the object for the whole clip."""

    hints: Hints
    frame: int


class _Encoded(NamedTuple):
    features: Features
    units: Tensor
    logits: Tensor


@dataclass
class VideoPredictor:
    """The `dinov2` methods rank across frames. The others have no features for that, and take each frame alone."""

    predictor: Predictor
    device: torch.device
    workers: Workers

    def maps(
        self, frames: Callable[[], Iterable[Picture]], choice: Choice | None, keep_photo: bool, as_floats: bool
    ) -> Iterator[tuple[Pending, Predicted]]:
        """Yield each frame's prediction, in order. With a choice, the frames up to it are gone through twice."""
        pendings = self.workers.map(lambda frame: prepare(self.predictor, frame, None, keep_photo, as_floats), frames())
        batches = itertools.batched(pendings, FRAMES_AT_ONCE)  # noqa: B911
        if isinstance(self.predictor.network, SaliencyNetwork):
            yield from self._steadied(batches, None if choice is None else self._following(frames(), choice))
            return
        require(choice is None, f"only the dinov2 methods follow an object through a clip, not {self.predictor.name}")
        for batch in batches:
            yield from zip(batch, predict(self.predictor, self.device, batch)(), strict=True)

    def _steadied(
        self, batches: Iterable[tuple[Pending, ...]], follow: Callable[[Tensor, Tensor], Tensor] | None
    ) -> Iterator[tuple[Pending, Predicted]]:
        steadier, waiting = Steadier(), deque[tuple[tuple[Pending, ...], Tensor, _Encoded]]()
        for batch in itertools.chain(batches, [()]):
            with self._working():
                if batch:
                    working = send_rgb([pending.prepared.working for pending in batch], self.device)
                    encoded = self._encode(working)
                    logits = encoded.logits
                    if follow is not None:
                        logits = torch.cat([follow(*pair) for pair in zip(encoded.units, logits.split(1), strict=True)])
                    steadier.add(encoded.units, logits)
                    waiting.append((batch, working, encoded._replace(logits=logits)))
                # A short batch is the last one.
                offsets = steadier.take(is_last=len(batch) < FRAMES_AT_ONCE)
            while offsets is not None and len(offsets):
                ready, working, encoded = waiting.popleft()
                own, offsets = offsets.split([len(ready), len(offsets) - len(ready)])
                features = encoded.features._replace(steadied=encoded.logits + own)
                with self._working():
                    output = self.predictor.forward_intermediates(working, features=features)
                    wait = bring_back(self.predictor, ready, Prediction(output.scores, output.confidence))
                yield from zip(ready, wait(), strict=True)

    def _following(self, frames: Iterable[Picture], choice: Choice) -> Callable[[Tensor, Tensor], Tensor]:
        """Go back from the chosen frame to the first. Give a function that holds each frame's logits to the object."""
        # Frames cannot be decoded backwards, so the earlier ones wait on disk, at the working size.
        with tempfile.TemporaryFile() as spool:
            count, offsets = 0, []
            for count, frame in enumerate(itertools.islice(frames, choice.frame + 1), start=1):
                if count <= choice.frame:
                    offsets.append(spool.tell())
                    np.save(spool, prepare(self.predictor, frame).prepared.working.numpy(force=True))
            if count <= choice.frame:
                raise UsageError(f"there is no frame {choice.frame}: the clip has {count}, counted from 0")
            prompter = Prompter(self.predictor, self.device, as_photo(self.predictor, frame))
            levels = prompter.result(choice.hints).levels.resize((_MASK_SIDE, _MASK_SIDE))
            with self._working():
                mask = torch.from_numpy(np.array(levels)).to(self.device)[None, None] / 255
                units = self._encode(prompter.working).units[0]
                backwards, forwards = Follower(units, mask), Follower(units, mask)
                known = [backwards.chosen[1]]
                for offset in reversed(offsets):
                    spool.seek(offset)
                    encoded = self._encode(send_rgb([torch.from_numpy(np.load(spool))], self.device))
                    known.append(backwards.follow(encoded.units[0], encoded.logits))
        return lambda units, logits: restricted(logits, known.pop() if known else forwards.follow(units, logits))

    def _encode(self, working: Tensor) -> _Encoded:
        network: Any = self.predictor.network
        features: Any = self.predictor.encode(working)
        tokens = network.head.standardise(features.tokens)[:, :, -2:]
        return _Encoded(features, F.normalize(tokens, dim=-1).flatten(2) * 0.5**0.5, network.logits(features))

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        """A generator must not hold these while its caller runs."""
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False), working_on(self.device):
            yield
