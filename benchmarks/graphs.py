"""Show what the ranking adds: fit a head from nothing with its cues and without them, on the same features."""

import argparse
import tempfile
from pathlib import Path
from unittest import mock

import torch

import torchsal
from benchmarks.datasets import figures, load_pairs, print_row, read_dataset
from torchsal.fitting.rounds import Fit
from torchsal.methods.dinov2.head import Head
from torchsal.runtime.devices import choose_device


def blind_to(count):
    """Have every head take zeros for its first cues."""
    forward = Head.forward

    def blinded(head, tokens, cues, prompt_cues=None):
        return forward(head, tokens, cues * (torch.arange(cues.shape[-1], device=cues.device) >= count), prompt_cues)

    return mock.patch.object(Head, "forward", blinded)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images")
    parser.add_argument("masks")
    parser.add_argument("datasets", nargs="+", help="to score on")
    parser.add_argument("--max-images", type=int, default=750)
    arguments = parser.parse_args()
    hidden = {"with the ranking": 0, "without it": 2 * len(torchsal.load().held().layout.graphs)}
    models, device = {}, choose_device()
    with tempfile.TemporaryDirectory() as cache, mock.patch.object(Fit, "validated", lambda _, __, p, *___: (p, {})):
        for name, count in hidden.items():
            with blind_to(count):
                given = {"from_scratch": True, "max_images": arguments.max_images, "cache": cache, "progress": True}
                models[name] = torchsal.load(prior=torchsal.fit(arguments.images, arguments.masks, **given)).to(device)
            for progress in Path(cache).glob("head-*"):
                progress.unlink()

    print_row("maxF / IoU", *hidden, header=True)
    for folder in arguments.datasets:
        scores = {name: torchsal.metrics.Accumulator() for name in hidden}
        for photo, mask in load_pairs(read_dataset(folder)):
            features = None
            for name, model in models.items():
                prepared = model.prepare(photo.to(device))
                features = features or model.encode(prepared.working)
                with blind_to(hidden[name]):
                    output = model.forward_intermediates(prepared.working, features=features)
                scores[name].update(model.finish(prepared, output.scores).cpu(), mask)
        print_row(Path(folder).name, *(figures(s.compute()[key] for key in ("max_f", "iou")) for s in scores.values()))


if __name__ == "__main__":
    main()
