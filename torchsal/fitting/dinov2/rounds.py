"""The course of a fit: first labels, a round that improves or completes them, and the round that is kept."""

import copy
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchsal.errors import FileError, OnError
from torchsal.features.colour import to_lab
from torchsal.features.network import network_dtype
from torchsal.fitting.dinov2.pictures import SIDE
from torchsal.fitting.dinov2.tables import Table
from torchsal.fitting.dinov2.training import Sample, Schedule, run_head, standardised, train
from torchsal.fitting.dinov2.views import Store
from torchsal.fitting.photos import Photos
from torchsal.inference.stream import Task, stream
from torchsal.io.stamps import digest, state_of
from torchsal.methods import Options, load
from torchsal.methods.dinov2.head import Head
from torchsal.methods.dinov2.method import refine, soften
from torchsal.methods.prior import Prior
from torchsal.ops.resample import resize

FIRST_ROUND, LAST_ROUND = Schedule(epochs=0.35, batch_size=8), Schedule(epochs=3)
TUNING = Schedule(epochs=16, batch_size=8, matrix_rate=0.004, other_rate=0.003, weight_decay=0)
"""For a head that is fitted already."""
TUNING_SHOWINGS = 4000
"""A larger set gets fewer epochs, to keep to this many samples shown, but no fewer than from scratch."""
HALF_TRUST = 2
"""With this many labelled photos, a fit moves half of the way from where it started to what it learned."""
HELD_OUT_SHARE, MOST_HELD_OUT = 5, 200
"""Every so-manieth photo with a mask is held out, up to this many."""
TEACHER_SHARE = 0.5
SIZE_POWERS = {"teacher": 1.25, "masks": 0.75}
"""A photo is shown in inverse proportion to this power of its label's area. Most photos have one large object, and
a teacher's large labels are also the ones that take in the scenery. Masks that adapt a prior all count alike."""
SMALL_AREA = 0.07
"""A smaller label counts as this large."""
PICTURES_WITH_MASKS = 0.5
"""Masks need fewer composed pictures than a teacher's maps do."""
_STANDARDISING_PHOTOS = 64


class Fit:
    """One fit of the `dinov2` head.

    Args:
        photos: What to fit to.
        store: Keeps their features.
        head: Where to start, on the network's device.
        start: The prior that the head came from. With none, it starts from nothing.
        options: For loading a teacher.
    """

    def __init__(self, photos: Photos, store: Store, head: Head, start: Prior | None, options: Options) -> None:
        self.photos, self.store, self.head, self.start, self.options = photos, store, head, start, options

    def run(self, on_error: OnError) -> dict[str, Any]:
        """Fit the head in place, and say how."""
        if not (readable := self.store.read_photos(on_error)):
            raise FileError("none of the photos could be read")
        labels = self.masks() if self.photos.masks else self.teacher_maps()
        labelled = [index for index in readable if index in self.photos.masks or not self.photos.masks]
        if not labelled:
            raise FileError("none of the photos with a mask could be read")
        step = max(HELD_OUT_SHARE, len(labelled) // MOST_HELD_OUT)
        held_out = labelled[step - 1 :: step][:MOST_HELD_OUT] if self.photos.masks else []
        known, unknown = sorted(set(labelled) - set(held_out)), sorted(set(readable) - set(labelled))

        samples = self.samples(readable, known, labels)
        if self.start is None:
            self.standardise(known)
        initial, before = copy.deepcopy(self.head), self.iou(self.head, held_out, labels)
        if unknown or (self.start is None and not self.photos.masks):
            labels = self.relabel(self.trained(samples, labels, FIRST_ROUND), labels, unknown or known)
            # The labelled photos keep at least half of the say.
            say = min(len(samples) / max(len(unknown), 1), 1)
            samples += [Sample(self.whole, photo, say) for photo in unknown]
        trust = 1.0 if self.start is None else len(known) / (len(known) + HALF_TRUST)
        learned = self.trained(samples, labels, LAST_ROUND).state_dict()
        self.head.load_state_dict({name: own.lerp(learned[name], trust) for name, own in initial.state_dict().items()})

        record: dict[str, Any] = {"images": len(readable), "labels": "masks" if self.photos.masks else "own output"}
        if held_out:
            if (after := self.iou(self.head, held_out, labels)) < before:
                self.store.reporter.say(f"the fit scored {after:.3f} on the held-out photos, so its start is kept")
                self.head.load_state_dict(initial.state_dict())
            record["held_out"] = {"photos": len(held_out), "before": before, "after": max(after, before)}
        return record | {"masks": len(labelled) * bool(self.photos.masks), "start": self.start and self.start.digest}

    def samples(self, readable: Sequence[int], known: Sequence[int], labels: Table) -> list[Sample]:
        """Describe the photos, and list every view of the known ones and every picture made from them."""
        self.whole, (small, shown), weights = (
            self.store.whole(),
            self.store.small(readable),
            self.weights(known, labels),
        )
        pictures = self.store.pictures(known, labels, PICTURES_WITH_MASKS if self.photos.masks else 1)
        made = self.store.windows({photo: weight**0.5 for photo, weight in weights.items()}, labels), *pictures
        return [
            *(Sample(self.whole, photo, weight) for photo, weight in weights.items()),
            *(Sample(small, row, weights[photo]) for row, photo in enumerate(shown) if photo in weights),
            *(Sample(table, row) for table in made for row in range(len(table))),
        ]

    def weights(self, photos: Sequence[int], labels: Table) -> dict[int, float]:
        """Say how often to show each photo. The mean is 1."""
        power = 0 if self.start and self.photos.masks else SIZE_POWERS["masks" if self.photos.masks else "teacher"]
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
        """Keep the maps of `dino`, or of two looks with the prior that the fit starts from."""

        def maps(missing: range) -> Iterator[Tensor]:
            device, paths = self.store.network.device, self.photos.paths
            teacher = load("dino") if self.start is None else load("dinov2-fine", **self.options)
            tasks = (Task(paths[index], paths[index]) for index in missing)
            for task in stream(teacher.to(device), device, tasks, self.store.workers):
                yield torch.zeros(1, 1, 1, 1) if task.error else task.outcome.saliency[None, None]

        return self.store.labels("dino" if self.start is None else self.start.digest, maps, "labelling")

    def standardise(self, photos: Sequence[int]) -> None:
        """Measure each channel's mean and deviation."""
        rows = self.whole.read(photos[:: max(len(photos) // _STANDARDISING_PHOTOS, 1)])
        deviation, mean = torch.std_mean(rows["features"] * rows["step"] + rows["offset"], (0, 1))
        self.head.mean.copy_(mean)
        self.head.deviation.copy_(deviation.clamp(min=1e-3))

    def trained(self, samples: Sequence[Sample], labels: Table, schedule: Schedule) -> Head:
        """Train a copy of the head."""
        head = copy.deepcopy(self.head)
        if self.start is not None:
            epochs = min(max(TUNING_SHOWINGS / len(samples), LAST_ROUND.epochs), TUNING.epochs)
            schedule = dataclasses.replace(TUNING, epochs=epochs)
        names = [(table.path.name, *rest) for table, *rest in samples]
        source = digest(names, labels.path.name, dataclasses.astuple(schedule), self.start and self.start.digest)
        train(head, samples, labels, schedule, self.store, self.store.cache.path("head", source))
        return head

    def relabel(self, head: Head, labels: Table, photos: Sequence[int]) -> Table:
        """Label some photos by a head: alone where they have no mask, and otherwise together with the teacher."""
        chosen, share = set(photos), 0 if self.photos.masks else TEACHER_SHARE

        def mixed(missing: range) -> Iterator[Tensor]:
            for part, scores in self.scores(head, missing):
                old = labels.read(part)["label"] / 255
                new = ((torch.lerp(scores, old, share) - 0.5) * 2 + 0.5).clamp(0, 1)
                yield torch.where(torch.tensor([index in chosen for index in part])[:, None, None, None], new, old)

        weights = digest([float(weight.sum()) for weight in head.parameters()])
        return self.store.labels(digest(labels.path.name, weights, list(photos)), mixed, "relabelling")

    def iou(self, head: Head, photos: Sequence[int], labels: Table) -> float:
        """Give a head's mean IoU on some photos."""
        total = 0.0
        for part, scores in self.scores(head, photos):
            found, truth = scores > 0.5, labels.read(part)["label"] > 127
            total += float((((found & truth).sum((1, 2, 3)) + 1) / ((found | truth).sum((1, 2, 3)) + 1)).sum())
        return total / max(len(photos), 1)

    def scores(self, head: Head, photos: Sequence[int]) -> Iterator[tuple[Sequence[int], Tensor]]:
        """Yield batches of photos with a head's (B, 1, SIDE, SIDE) scores of them, on the CPU."""
        device, size = self.store.network.device, self.store.batch_size
        dtype = network_dtype("auto", device)
        for part in (photos[start : start + size] for start in range(0, len(photos), size)):
            rows = {name: values.to(device) for name, values in self.whole.read(part).items()}
            logits = run_head(head, standardised(head, rows, dtype), rows["cues"])
            yield part, resize(refine(soften(logits), to_lab(rows["pixels"] / 255)), (SIDE, SIDE)).cpu()
