"""Measure cutouts of composites, laid on magenta, against the plain way: a map as the photo's alpha."""

import argparse

import numpy as np
from PIL import Image

import torchsal
from benchmarks.composites import EDGES, composite, on_magenta
from benchmarks.datasets import print_row

SIZES = {"0.3 MP": (640, 480), "12 MP": (4000, 3000)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[3, 4, 5])
    parser.add_argument("--picture", help="save the last results on fur here, beside the truth")
    arguments = parser.parse_args()
    print_row("Mean error, in levels of 255", "`dino`'s map as alpha", "the default's map", "`cutout`", header=True)
    for name, size in SIZES.items():
        for edge in EDGES:
            errors = []
            for seed in (
                arguments.seeds if size[0] < 1000 else [arguments.seeds[EDGES.index(edge) % len(arguments.seeds)]]
            ):
                photo, foreground, alpha = composite(edge, seed, size)
                cut, truth = np.asarray(torchsal.cutout(photo), np.float32), on_magenta(foreground, alpha)
                results = [on_magenta(photo, torchsal.detect(photo, m).numpy()[..., None]) for m in ("dino", None)]
                results.append(on_magenta(cut[..., :3], cut[..., 3:] / 255))
                errors.append([np.abs(result - truth).mean() for result in results])
            if arguments.picture and edge == "fur":
                Image.fromarray(np.hstack([*results, truth]).astype(np.uint8)).resize((2560, 480)).save(
                    arguments.picture
                )
            print_row(f"{name}, {edge}", *(f"{error:.2f}" for error in np.mean(errors, axis=0)))


if __name__ == "__main__":
    main()
