"""Show how much a head leans on each graph, by giving every patch of a photo that graph's mean cues."""

import argparse

import torchsal
from benchmarks.datasets import figures, load_pairs, print_row, read_dataset


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+")
    parser.add_argument("--prior")
    parser.add_argument("--step", type=int, default=1, help="take every so many photos")
    arguments = parser.parse_args()
    model = torchsal.load(prior=arguments.prior)
    network, graphs = model.held(), model.held().layout.graphs
    changes = {"nothing": slice(0)} | {graph.name: slice(2 * i, 2 * i + 2) for i, graph in enumerate(graphs)}
    changes |= {"all graphs": slice(2 * len(graphs)), "the class token's cues": slice(2 * len(graphs), None)}
    scores = {change: torchsal.metrics.Accumulator() for change in changes}
    for photo, mask in load_pairs(p for folder in arguments.datasets for p in read_dataset(folder, arguments.step)):
        prepared = model.prepare(photo)
        features = network.encode(prepared.working / 255)
        for change, columns in changes.items():
            cues = features.cues.clone()
            cues[..., columns] = cues[..., columns].mean(1, keepdim=True)
            logits = network.decode(features._replace(cues=cues)).logits
            scores[change].update(model.finish(prepared, network.refine(features, logits)), mask)
    print_row("Taken away", "maxF / IoU", header=True)
    for change, accumulator in scores.items():
        print_row(change, figures(accumulator.compute()[key] for key in ("max_f", "iou")))


if __name__ == "__main__":
    main()
