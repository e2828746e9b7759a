"""Take graphs out of a prior. Its head gets their mean cues in their place, and should then be fitted again."""

import argparse
import dataclasses

import torch

import torchsal
from torchsal.errors import raise_error
from torchsal.fitting.photos import choose_photos
from torchsal.methods.prior import find_prior

PHOTOS = 32


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images")
    parser.add_argument("-o", "--output", required=True)
    parser.add_argument("--prior", required=True)
    parser.add_argument("--keep", nargs="+", required=True, help="the graphs' names")
    arguments = parser.parse_args()
    prior = find_prior(arguments.prior, "dinov2")
    model, paths = torchsal.load(prior=prior), choose_photos(arguments.images, None, "auto", PHOTOS, raise_error).paths
    with torch.no_grad():
        cues = [model.held().encode(model.shrink(torchsal.read_image(path)[None]) / 255).cues for path in paths]
    means, graphs = torch.cat(cues).mean((0, 1)), prior.layout["graphs"]

    is_kept = torch.ones(len(means), dtype=torch.bool)
    is_kept[: 2 * len(graphs)] = torch.tensor([graph["name"] in arguments.keep for graph in graphs]).repeat_interleave(
        2
    )
    weight, bias = prior.tensors["from_cues.0.weight"], prior.tensors["from_cues.0.bias"]
    changed = {"from_cues.0.weight": weight[:, is_kept], "from_cues.0.bias": bias + weight @ (means * ~is_kept)}
    layout = prior.layout | {"graphs": [graph for graph in graphs if graph["name"] in arguments.keep]}
    dataclasses.replace(prior, tensors=prior.tensors | changed, layout=layout).save(arguments.output)


if __name__ == "__main__":
    main()
