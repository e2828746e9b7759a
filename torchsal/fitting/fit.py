"""Fit a prior, for either family of methods."""

import dataclasses
import os
import shutil

import torch

from torchsal.batch.inputs import Inputs
from torchsal.errors import OnError, raise_error, require
from torchsal.features.vit import DINOV2_BACKBONES
from torchsal.fitting.cache import open_cache
from torchsal.fitting.photos import choose_photos
from torchsal.fitting.reviewed import labels_folder, reviewed_photos, scratch_of
from torchsal.fitting.rounds import Fit
from torchsal.fitting.views import Store, cache_key, load_for_views
from torchsal.io.truth import MaskKind
from torchsal.methods import resolve
from torchsal.methods.dino.head import Heads
from torchsal.methods.dinov2.head import Head
from torchsal.methods.dinov2.layout import Layout
from torchsal.methods.learned import LearnedSettings
from torchsal.methods.prior import Prior, PriorLike, find_prior
from torchsal.runtime.devices import Device, choose_device, ignoring_default_device, working_on
from torchsal.runtime.progress import Reporter
from torchsal.runtime.threads import Workers

_MOST_PHOTOS_FOR_DINO = 600
"""Its small heads gain nothing from more."""

PathLike = str | os.PathLike[str]


@ignoring_default_device
def fit(
    images: Inputs,
    masks: PathLike | None = None,
    *,
    method: str | None = None,
    prior: PriorLike | None = None,
    from_scratch: bool = False,
    adapters: bool = False,
    backbone: str | None = None,
    weights: PathLike | None = None,
    device: Device = None,
    max_images: int | None = None,
    mask_kind: MaskKind = "auto",
    cache: PathLike | None = None,
    workers: int | None = None,
    on_error: OnError = raise_error,
    progress: bool = False,
) -> Prior:
    """Fit a prior to your own photos. After an interruption, the same call goes on where it stopped.

    Args:
        images: Image files, folders, and text files with one path to a line. Or one folder that `review` has
            worked on, whose accepted and corrected photos come with their masks.
        masks: A folder with masks for some or all of the photos, paired by relative path and stem.
        method: The prior serves this method's family. That of `dino` always starts from nothing.
        prior: Where to start. By default "supervised".
        from_scratch: Start from nothing, which needs thousands of photos. Without masks, `dino` is the teacher.
        adapters: Tune the backbone's last blocks too. It takes ten times as long, and pays with hundreds of photos.
        backbone: For a fit from scratch, the hub name of another DINOv2 than ViT-S.
        weights: A local copy of the backbone's weights.
        device: Where to run. By default, the GPU if there is one.
        max_images: A larger set is sampled evenly. By default all are taken, or 600 for `dino`.
        mask_kind: As for `read_mask`.
        cache: A folder to keep the features in, about 1.6 MB a photo. By default they go once the fit is done.
        workers: The threads that read. By default, one for each usable core, up to 16.
        on_error: Told of each unreadable photo, after which the rest go on. By default that raises.
        progress: Whether to show progress on stderr.

    Returns:
        The prior, for `prior=` or to `save`. With five masks or more, its `settings["held_out"]` has the IoU before
        and after, on photos that it did not learn from.
    """
    method, settings = resolve(method, {"prior": prior} if method is None else {})
    require(isinstance(settings, LearnedSettings), f"{method} has no prior: fit one for dinov2 or dino")
    family = method.partition("-")[0]
    from_scratch |= family == "dino"
    require(prior is None or not from_scratch, "this fit starts from nothing, so it takes no prior")
    require(
        backbone is None or (from_scratch and family == "dinov2"), "only a fit of dinov2 from scratch takes a backbone"
    )
    require(not adapters or family == "dinov2", "only the dinov2 methods take adapters")
    require(backbone in (None, *DINOV2_BACKBONES), f"the backbone must be one of {', '.join(DINOV2_BACKBONES)}")
    device, reporter = choose_device(device), Reporter(quiet=not progress)
    most = _MOST_PHOTOS_FOR_DINO if family == "dino" and max_images is None else max_images
    require(most is None or most > 0, f"max_images must be positive, not {most}")
    if labels := labels_folder(images) if masks is None else None:
        photos = reviewed_photos(labels, most, on_error)
    else:
        photos = choose_photos(images, masks, mask_kind, most, on_error)
    if masks is not None and len(photos.masks) < len(photos.paths):
        reporter.say(f"{len(photos.masks)} of {len(photos.paths)} photos have masks")

    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        working_on(device),
        Workers(workers) as pool,
    ):
        # From scratch, this gives only the layout and the refiner, which without masks has seen none.
        start = find_prior("label-free" if from_scratch and not photos.masks else prior, family)
        start = _untrained(start, backbone) if from_scratch else start
        # Adapters that are to be trained must not be merged.
        network = load_for_views(dataclasses.replace(start, adapters={}) if adapters else start, weights, device)
        with open_cache(cache, cache_key(photos.paths, network, start), reporter) as files:
            store = Store(files, photos.paths, network, pool, reporter, as_pixels=adapters)
            fitted = Fit(photos, store, start, weights).run(on_error)
    if labels is not None:
        shutil.rmtree(scratch_of(labels), ignore_errors=True)
    return fitted


def _untrained(like: Prior, backbone: str | None) -> Prior:
    """Give a prior of the same layout, with random weights."""
    like = dataclasses.replace(like, backbone=backbone or like.backbone, weights=None, adapters={})
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        head = Heads() if like.family == "dino" else Head(Layout.of(like))
    return dataclasses.replace(like, tensors=head.state_dict())
