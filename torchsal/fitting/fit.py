"""Fit a prior, for either family of methods."""

import os

import torch

from torchsal.batch.inputs import Inputs
from torchsal.errors import OnError, raise_error, require
from torchsal.features.dino import DinoV2Tokens
from torchsal.fitting.cache import open_cache
from torchsal.fitting.dino.rounds import MOST_PHOTOS, fit_dino
from torchsal.fitting.dinov2.pictures import SIDE
from torchsal.fitting.dinov2.rounds import Fit
from torchsal.fitting.dinov2.views import SMALL_SIDE, Store, cache_key
from torchsal.fitting.photos import choose_photos
from torchsal.io.truth import MaskKind
from torchsal.methods import resolve
from torchsal.methods.dinov2.head import LAYOUT, Head
from torchsal.methods.learned import LearnedSettings
from torchsal.methods.prior import Prior, PriorLike, find_prior
from torchsal.runtime.devices import Device, choose_device, ignoring_default_device, working_on
from torchsal.runtime.progress import Reporter
from torchsal.runtime.threads import Workers

PathLike = str | os.PathLike[str]


@ignoring_default_device
def fit(
    images: Inputs,
    masks: PathLike | None = None,
    *,
    method: str | None = None,
    prior: PriorLike | None = None,
    from_scratch: bool = False,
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
        images: Image files, folders, and text files with one path to a line.
        masks: A folder with masks for some or all of the photos, paired by relative path and stem.
        method: The prior serves this method's family. That of `dino` always starts from nothing.
        prior: Where to start. By default "supervised" with masks, and "label-free" without.
        from_scratch: Start from nothing, which needs thousands of photos. Without masks, `dino` is the teacher.
        weights: A local copy of the network's weights.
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
    is_dino = not method.startswith("dinov2")
    require(prior is None or not (from_scratch or is_dino), "this fit starts from nothing, so it takes no prior")
    device, reporter = choose_device(device), Reporter(quiet=not progress)
    most = MOST_PHOTOS if is_dino and max_images is None else max_images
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
        if is_dino:
            return fit_dino(photos, weights, device, pool, reporter, on_error)
        start = None if from_scratch else find_prior(prior or ("supervised" if masks else "label-free"), "dinov2")
        network = DinoV2Tokens((SIDE, SMALL_SIDE), weights).to(device)
        network.set_precision("auto", compiled=False)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            head = Head()
        if start is not None:
            start.fill(head, network, LAYOUT)
        with open_cache(cache, cache_key(photos.paths, network), reporter) as files:
            store = Store(files, photos.paths, network, pool, reporter)
            record = Fit(photos, store, head.to(device), start, {"prior": start, "weights": weights}).run(on_error)
    tensors = {name: tensor.cpu() for name, tensor in head.state_dict().items()}
    return Prior("dinov2", network.architecture.hub.repository, network.digest, LAYOUT, tensors, record)
