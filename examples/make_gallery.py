"""Draw the README's picture: each sample photo and its cutout, from the default."""

from pathlib import Path

from matplotlib.figure import Figure

import torchsal

ROOT = Path(__file__).parent.parent


def main():
    photos = {path: torchsal.read_image(path).permute(1, 2, 0) for path in sorted(ROOT.glob("samples/*.jpg"))}
    figure = Figure(figsize=(8, 3), layout="constrained")
    grid = figure.subplots(2, len(photos), width_ratios=[photo.shape[1] / photo.shape[0] for photo in photos.values()])
    for column, (path, photo) in zip(grid.T, photos.items(), strict=True):
        rows = {"photo": photo, "cutout": torchsal.cutout(path)}
        for axes, (name, picture) in zip(column, rows.items(), strict=True):
            axes.imshow(picture)
            axes.set(xticks=[], yticks=[], ylabel=name if axes in grid[:, 0] else None)
    figure.savefig(ROOT / "docs/gallery.jpg", dpi=110)


if __name__ == "__main__":
    main()
