"""The course of a fit: first labels, a round that improves or completes them, and the round that is kept."""

import contextlib
import dataclasses
import os
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchsal.errors import FileError, OnError
from torchsal.features.adapters import attach_adapters, stored_adapters
from torchsal.fitting.photos import Photos
from torchsal.fitting.pictures import KINDS, PLAIN_KINDS, SIDE
from torchsal.fitting.tables import Table
from torchsal.fitting.training import Sample, Schedule, train
from torchsal.fitting.views import Store
from torchsal.inference.models import load_predictor
from torchsal.inference.predictor import Predictor
from torchsal.inference.stream import Task, stream
from torchsal.io.images import read_image
from torchsal.io.stamps import digest, state_of
from torchsal.methods import Options
from torchsal.methods.dino.ranking import rank_from_attention, refine
from torchsal.methods.prior import Prior
from torchsal.ops.confidence import calibrate
from torchsal.ops.resample import resize

FIRST_ROUND, LAST_ROUND = Schedule(epochs=0.35, batch_size=8), Schedule(epochs=3)
TUNING = Schedule(epochs=16, batch_size=8, matrix_rate=0.004, other_rate=0.003, weight_decay=0)
"""For a head that is fitted already."""
TUNING_SHOWINGS = 4000
"""A larger set gets fewer epochs, to keep to this many samples shown, but no fewer than from scratch."""
ADAPTING = Schedule(epochs=8, batch_size=8, matrix_rate=0.002, other_rate=0.001, weight_decay=0)
"""For a fitted head together with the backbone's adapters."""
ADAPTING_SHOWINGS, FEWEST_ADAPTING_EPOCHS = 2000, 0.8
"""As `TUNING_SHOWINGS`. Weights show a photo with a small object several times in an epoch, and an easy one less."""
_SMALLEST_BATCH = 4
FEWEST_STEPS = {"dinov2": 32, "dino": 160}
"""From scratch, a tiny set gets smaller batches and more epochs, as if each of its epochs had this many steps."""
INTERPOLATION_PHOTOS = {"masks": 2, "teacher": 12}
"""With n labelled photos, the weights move n / (n + this) of the way from their start to what was learned.
A teacher's maps say less than masks do."""
VALIDATION_STRIDE, MOST_HELD_OUT = 5, 200
"""Every fifth photo with a mask is held out, up to this many."""
TEACHER_SHARE = 0.5
"""The first labels' part in the second ones. The first round has the rest."""
SIZE_POWERS = {"teacher": 1.25, "masks": 0.75}
"""A photo is shown in inverse proportion to this power of its label's area. Most photos have one large object, and
a teacher's large labels are also the ones that take in the scenery."""
NARROW_SET = 1000
"""Fewer masks than this adapt a prior to one kind of photo, and all count alike."""
SMALL_AREA = 0.07
"""A smaller label counts as this large."""
PICTURES_WITH_MASKS = 0.5
"""Masks need fewer composed pictures than a teacher's maps do."""
_STANDARDISING_VIEWS = 64


class Fit:
    """One fit of a network's head, and of its backbone's adapters if the store keeps pixels.

    Args:
        photos: What to fit to.
        store: Keeps their features, and holds the network.
        start: The prior that the network was loaded from. With no weights named, it is untrained.
        weights: The backbone's, if they are not the hub's.
    """

    def __init__(self, photos: Photos, store: Store, start: Prior, weights: str | os.PathLike[str] | None) -> None:
        self.photos, self.store, self.start, self.backbone_weights = photos, store, start, weights
        self.head, self.from_scratch = store.network.head, start.weights is None
        self.source = "masks" if photos.masks else "teacher"
        self.adapters = attach_adapters(store.network.backbone, start.adapters) if store.as_pixels else {}

    def run(self, on_error: OnError) -> Prior:
        """Fit the head."""
        if not (readable := self.store.read_photos(on_error)):
            raise FileError("none of the photos could be read")
        labelled = [index for index in readable if index in self.photos.masks or not self.photos.masks]
        if not labelled:
            raise FileError("none of the photos with a mask could be read")
        self.whole = self.store.whole()
        labels = self.masks() if self.photos.masks else self.teacher_maps()
        stride = max(VALIDATION_STRIDE, len(labelled) // MOST_HELD_OUT)
        held_out = labelled[stride - 1 :: stride][:MOST_HELD_OUT] if self.photos.masks else []
        known, unknown = sorted(set(labelled) - set(held_out)), sorted(set(readable) - set(labelled))

        samples = self.samples(readable, known, labels)
        if self.from_scratch:
            some = (table.read([row]) for table, row, _ in samples[:: max(len(samples) // _STANDARDISING_VIEWS, 1)])
            self.head.measure(torch.cat([self.store.tokens(view) for view in some], dim=1))
        initial = self.prior()
        if unknown or (self.from_scratch and not self.photos.masks):
            labels = self.relabel(self.trained(initial, samples, labels, FIRST_ROUND), labels, unknown or known)
            # The labelled photos keep at least half of the total weight.
            weight = min(len(samples) / max(len(unknown), 1), 1)
            samples += [Sample(self.whole, photo, weight) for photo in unknown]
        share = 1.0 if self.from_scratch else len(known) / (len(known) + INTERPOLATION_PHOTOS[self.source])
        learned = self.trained(initial, samples, labels, LAST_ROUND)
        fitted = dataclasses.replace(
            initial,
            tensors={name: start.lerp(learned.tensors[name], share) for name, start in initial.tensors.items()},
            adapters={name: start.lerp(learned.adapters[name], share) for name, start in initial.adapters.items()},
        )

        record: dict[str, Any] = {"images": len(readable), "labels": "masks" if self.photos.masks else "own output"}
        record |= {
            "masks": len(labelled) * bool(self.photos.masks),
            "start": None if self.from_scratch else self.start.digest,
        }
        if held_out:
            fitted, record["held_out"] = self.validated(initial, fitted, held_out, labels)
        return dataclasses.replace(fitted, settings=record)

    def prior(self) -> Prior:
        """Give the network as it is now."""
        tensors = {name: tensor.to("cpu", copy=True) for name, tensor in self.head.state_dict().items()}
        adapters, weights = stored_adapters(self.adapters) or self.start.adapters, self.store.network.backbone.digest
        return dataclasses.replace(self.start, weights=weights, tensors=tensors, adapters=adapters, name="the prior")

    def predictor(self, prior: Prior, method: str | None = None) -> Predictor:
        """Load a prior as `detect` would."""
        return load_predictor(method, self.store.device, Options(prior=prior, weights=self.backbone_weights))

    def samples(self, readable: Sequence[int], known: Sequence[int], labels: Table) -> list[Sample]:
        """List every view of the known photos, and every picture made from them."""
        (small, shown), weights = self.store.small(readable), self.weights(known, labels)
        amount, kinds = (
            PICTURES_WITH_MASKS if self.photos.masks else 1,
            PLAIN_KINDS if self.start.family == "dino" else KINDS,
        )
        pictures = self.store.pictures(known, labels, {kind: share * amount for kind, share in kinds.items()})
        made = self.store.windows({photo: weight**0.5 for photo, weight in weights.items()}, labels), *pictures
        return [
            *(Sample(self.whole, photo, weight) for photo, weight in weights.items()),
            *(Sample(small, row, weights[photo]) for row, photo in enumerate(shown) if photo in weights),
            *(Sample(table, row) for table in made for row in range(len(table))),
        ]

    def weights(self, photos: Sequence[int], labels: Table) -> dict[int, float]:
        """Say how often to show each photo. The mean is 1."""
        is_narrow = self.photos.masks and not self.from_scratch and len(photos) < NARROW_SET
        power = 0 if is_narrow else SIZE_POWERS[self.source]
        areas = [int((labels.read([photo])["label"] > 127).sum()) / SIDE**2 for photo in photos]
        # A teacher that finds nothing in a photo has most likely failed.
        weights = [max(area, SMALL_AREA) ** -power if area else 1.0 for area in areas]
        mean = sum(weights) / len(weights)
        return {photo: round(weight / mean, 4) for photo, weight in zip(photos, weights, strict=True)}

    def masks(self) -> Table:
        """Keep the user's masks, and zeros for the photos that have none."""

        def read(index: int) -> Tensor:
            return self.photos.mask(index, SIDE) if index in self.photos.masks else torch.zeros(1, 1, 1, 1)

        source = digest({index: state_of(path) for index, path in self.photos.masks.items()}, self.photos.mask_kind)
        return self.store.labels(source, lambda missing: self.store.workers.map(read, missing), "reading masks")

    def teacher_maps(self) -> Table:
        """Keep first labels: the start's maps with a crop pass, or from scratch `dino`'s, or else DINO's attention."""

        def maps(missing: range) -> Iterator[Tensor]:
            if not self.from_scratch:
                yield from self.maps(self.predictor(self.start, "dinov2-fine"), missing)
            elif self.start.family != "dino":
                yield from self.maps(load_predictor("dino", self.store.device, {}), missing)
            else:
                for index in missing:
                    rows, images = self.whole.read([index]), self.store.photos.read([index])["pixels"] / 255
                    keys = self.store.tokens(rows).cpu()[:, :, 1]
                    yield (refine(rank_from_attention(keys, rows["cues"].float()), images) > 0.5).float()

        return self.store.labels("first" if self.from_scratch else self.start.digest, maps, "labelling")

    def maps(self, predictor: Predictor, photos: Sequence[int]) -> Generator[Tensor]:
        """Yield each photo's (1, 1, SIDE, SIDE) map, which is empty if it cannot be read."""
        tasks = (Task(self.photos.paths[index], self.photos.paths[index], as_floats=True) for index in photos)
        for task in stream(predictor, self.store.device, tasks, self.store.workers):
            yield resize(torch.zeros(1, 1, 1, 1) if task.error else task.outcome[None, None], (SIDE, SIDE))

    def trained(self, initial: Prior, samples: Sequence[Sample], labels: Table, schedule: Schedule) -> Prior:
        """Train the network from some weights."""
        self.head.load_state_dict(initial.tensors)
        for name, adapter in self.adapters.items():
            adapter.down.copy_(initial.adapters[f"{name}.down"])
            adapter.relative_up.copy_(initial.adapters[f"{name}.up"]).div_(adapter.row_norms)
        if self.from_scratch:
            steps = FEWEST_STEPS[self.start.family]
            batch_size = min(schedule.batch_size, max(len(samples) // steps, _SMALLEST_BATCH))
            epochs = schedule.epochs * max(steps * batch_size / len(samples), 1)
            schedule = dataclasses.replace(schedule, epochs=epochs, batch_size=batch_size)
        elif self.adapters:
            epochs = min(max(ADAPTING_SHOWINGS / len(samples), FEWEST_ADAPTING_EPOCHS), ADAPTING.epochs)
            schedule = dataclasses.replace(ADAPTING, epochs=epochs)
        else:
            epochs = min(max(TUNING_SHOWINGS / len(samples), LAST_ROUND.epochs), TUNING.epochs)
            schedule = dataclasses.replace(TUNING, epochs=epochs)
        names = [(table.path.name, *rest) for table, *rest in samples]
        source = digest(names, labels.path.name, dataclasses.astuple(schedule), initial.digest)
        train(self.store, self.adapters, samples, labels, schedule, self.store.cache.path("head", source))
        return self.prior()

    def relabel(self, prior: Prior, labels: Table, photos: Sequence[int]) -> Table:
        """Label some photos by a prior: alone where they have no mask, and otherwise together with the teacher."""
        chosen, share = set(photos), 0 if self.photos.masks else TEACHER_SHARE

        def mixed(missing: range) -> Iterator[Tensor]:
            with contextlib.closing(self.maps(self.predictor(prior), [i for i in missing if i in chosen])) as maps:
                for index in missing:
                    old = labels.read([index])["label"] / 255
                    yield torch.lerp(next(maps), old, share) if index in chosen else old

        return self.store.labels(digest(labels.path.name, prior.digest, list(photos)), mixed, "relabelling")

    def validated(
        self, initial: Prior, fitted: Prior, photos: Sequence[int], labels: Table
    ) -> tuple[Prior, dict[str, float]]:
        """Keep the prior that scores better on held-out photos, and fit its confidence to those."""
        before, after = (self.judge(prior, None, photos, labels) for prior in (initial, fitted))
        if after[1].mean() < before[1].mean():
            self.store.reporter.say(
                f"the fit scored {after[1].mean():.3f} on the held-out photos, so its start is kept"
            )
            fitted, after = initial, before
        results = {"global": after}
        if "crop" in fitted.calibration:
            results["crop"] = self.judge(fitted, "dinov2-fine", photos, labels)
        calibration = {name: calibrate(*results[name], start) for name, start in fitted.calibration.items()}
        scores = {"photos": len(photos), "before": float(before[1].mean()), "after": float(after[1].mean())}
        return dataclasses.replace(fitted, calibration=calibration), scores

    def judge(self, prior: Prior, method: str | None, photos: Sequence[int], labels: Table) -> tuple[Tensor, Tensor]:
        """Give the (N, K) measures of a prior's maps, and their (N,) IoUs."""
        predictor, measures, ious = self.predictor(prior, method), [], []
        for index in self.store.reporter.track(photos, "validating"):
            prepared = predictor.prepare(read_image(self.photos.paths[index])[None], size=(SIDE, SIDE))
            output = predictor.forward_intermediates(prepared.working.to(self.store.device))
            found, truth = predictor.finish(prepared, output.scores).cpu() > 0.5, labels.read([index])["label"] > 127
            measures.append(output.measures.cpu())
            ious.append(((found & truth).sum() + 1) / ((found | truth).sum() + 1))
        return torch.cat(measures), torch.stack(ious)
