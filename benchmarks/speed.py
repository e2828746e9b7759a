"""Time the methods and features through each interface on the best device, with the baselines in the same run."""

import argparse
import contextlib
import functools
import importlib.util
import io
import json
import subprocess
import sys
import tempfile
import traceback
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import timm
import torch
from PIL import Image
from torchvision.models.vgg import cfgs, make_layers

import torchsal
from benchmarks.datasets import print_row, read_dataset
from benchmarks.timing import SAMPLES, SIZES, clock, make_photos, race, save_outputs
from torchsal.deployment import export_onnx
from torchsal.errors import raise_error
from torchsal.features.network import network_dtype
from torchsal.inference.photos import predict_one
from torchsal.io.encoding import encode
from torchsal.io.stamps import Stamp
from torchsal.labelling.coco import write_coco
from torchsal.labelling.export import Export
from torchsal.labelling.labels import Labels
from torchsal.labelling.sheet import write_sheet
from torchsal.labelling.yolo import write_yolo
from torchsal.ops.refine import blur
from torchsal.runtime.devices import choose_device
from torchsal.transforms import SaliencyCutMix

SECTIONS = "baselines", "module", "command", "features", "tools", "bare_files", "onnx", "others", "superpixels", "start"
NETWORKS = "dinov2", "dinov2-fast", "dinov2-fine", "dino", "dino-fast", "paper"
BARE = {"dinov2": "DINOv2-S at 280", "dino": "DINO-S at 320", "paper": "VGG19 to conv4_4"}
PEER = "U²-Net at 320"


class Benchmark:
    """Each section is a method that yields rows. Times are milliseconds an image unless a heading says otherwise."""

    def __init__(self, arguments, folder):
        self.arguments, self.folder, self.device = arguments, folder, choose_device()
        self.on_gpu, self.methods = self.device.type == "cuda", arguments.methods
        self.labelled = read_dataset(arguments.data)[: arguments.photos] if arguments.data else []
        sources, counts = [photo for photo, _ in self.labelled] or SAMPLES, (arguments.photos, 4, 2)
        self.photos = {
            name: make_photos(folder / name, size, count, sources)
            for (name, size), count in zip(SIZES.items(), counts, strict=True)
        }
        self.small = self.photos["400 x 300"]

    def weights(self, method):
        return getattr(self.arguments, "vgg19" if method in ("paper", "paper-high") else method.split("-")[0], None)

    def bound(self, function, method, **options):
        return functools.partial(function, method=method, weights=self.weights(method), **options)

    def bare(self, name, precision, batch=1):
        """Give a network as its library ships it, with no decoding. Its weights do not affect its time."""
        if name == PEER:
            from backgroundremover.u2net.u2net import U2NET

            network, side = U2NET(), 320
        elif name == BARE["paper"]:
            network, side = make_layers(cfgs["E"])[:27], 224
        else:
            model, side = ("vit_small_patch14_reg4_dinov2", 280) if "v2" in name else ("vit_small_patch16_224", 320)
            network = timm.create_model(model, img_size=side, num_classes=0)
        form = {"device": self.device, "dtype": getattr(torch, precision), "memory_format": torch.channels_last}
        network, images = network.eval().to(**form), torch.randn(batch, 3, side, side).to(**form)
        return torch.no_grad()(lambda _: network(images))

    def baselines(self):
        """From a 400 x 300 file to its map. Each baseline is timed once, in turn with all that it is compared with."""
        families = {method: BARE[method.split("-")[0]] for method in self.methods if method in NETWORKS}
        names = [*dict.fromkeys(families.values()), *[PEER] * bool(importlib.util.find_spec("backgroundremover"))]
        for precision in self.arguments.precisions:
            # Against what torchsal chooses, a baseline runs in the dtype that it would choose.
            dtype = str(network_dtype(precision, self.device)).removeprefix("torch.")
            calls = {name: self.bare(name, dtype) for name in names}
            # The cache of `detect` holds four models, so the others would be loaded at every turn.
            for method in families:
                model = torchsal.load(method, weights=self.weights(method), precision=precision).to(self.device)
                calls[method] = lambda path, model=model: model(torchsal.read_image(path)[None].to(self.device)).cpu()
            times = race(calls, self.small)
            for name, ms in times.items():
                ratios = {"x bare": ms / times[families.get(name, name)], "U²-Net / it": times.get(PEER, np.nan) / ms}
                yield {"precision": precision, "method": name, "ms": ms} | ratios

    def module(self):
        """The module, on batches of the working size that are already on the device."""
        batches = (1, 8, 64, 256) if self.on_gpu else (1, 8)
        for method, compiled in [(m, False) for m in self.methods] + [(m, True) for m in self.arguments.compile]:
            model = torchsal.load(method, weights=self.weights(method), compile=compiled).to(self.device)
            images = torch.cat([model.shrink(torchsal.read_image(path)[None]) for path in self.small[:8]])
            inputs = {size: images.repeat(size, 1, 1, 1)[:size].to(self.device) for size in batches}
            inputs = {size: batch for size, batch in inputs.items() if size in (1, 64) or not compiled}
            start = clock()
            for batch in inputs.values() if self.on_gpu else [inputs[1]]:
                # A CUDA graph is recorded on the second call, and replayed from the third.
                for _ in range(3 if self.on_gpu else 1):
                    model(batch)
            row = {"method": method + " compiled" * compiled, "warm-up s": clock() - start}
            # Every size does the same number of images, so that none gains from a shorter, luckier run.
            for size in batches:
                row[f"batch {size}"] = _time_in_batches(model, inputs[size], max(batches)) if size in inputs else None
            if self.on_gpu:
                torch.cuda.reset_peak_memory_stats()
                model(inputs[64])
                row["GB at 64"] = torch.cuda.max_memory_allocated() / 1e9
            yield row

    def command(self):
        """The command's loop, from folder to folder."""
        counts, method = (3000, 200, 16) if self.on_gpu else (32, 16, 6), self.methods[0]
        model = torchsal.load(method, weights=self.weights(method)).to(self.device)
        folders = {
            name: make_photos(self.folder / f"many {name}", size, count, self.photos[name])
            for (name, size), count in zip(SIZES.items(), counts, strict=True)
        }
        save_outputs(model, self.device, self.small[0].parent, self.folder / "warm", "map")
        for kind in self.arguments.kinds:
            row = {"--save": kind}
            for name, paths in folders.items():
                start = clock()
                save_outputs(model, self.device, paths[0].parent, self.folder / f"out {name}", kind)
                row[name] = (clock() - start) * 1000 / len(paths)
            yield row

    def features(self):
        """The functions, from a file or from its photo and map."""
        method, rows = self.methods[0], {}
        detect = self.bound(torchsal.detect, method)
        cutmix, in_place = (SaliencyCutMix(num_classes=2, inplace=inplace) for inplace in (False, True))
        # Every patch is a quarter of its photo.
        cutmix.area = in_place.area = SimpleNamespace(sample=lambda: 0.25)
        for name, (width, height) in SIZES.items():
            photo = torchsal.read_image(self.photos[name][0]).to(self.device)
            saliency = detect(photo)
            batch = photo[None].contiguous(), photo.new_zeros(1).long(), saliency[None].clone()
            calls = {
                "detect": detect,
                "with a click": functools.partial(detect, clicks=[(width // 2, height // 2)]),
                "with a box": functools.partial(detect, box=(width // 4, height // 4, 3 * width // 4, 3 * height // 4)),
                "find_objects": self.bound(torchsal.find_objects, method),
                "cutout": self.bound(torchsal.cutout, method),
                "smart_crop to 224": lambda _, given=(photo, saliency): torchsal.smart_crop(*given, 224),
                "crop_around_object to 224": lambda _, given=(photo, saliency): torchsal.crop_around_object(
                    *given, 224
                ),
                "SaliencyCutMix": lambda _, given=batch: cutmix(*given),
                "with inplace=True": lambda _, given=batch: in_place(*given),
                "copying its patch alone": lambda _, given=(photo, saliency): [
                    planes[..., : planes.shape[-2] // 2, : planes.shape[-1] // 2].clone() for planes in given
                ],
            }
            for feature, ms in race(calls, self.photos[name][:4]).items():
                rows.setdefault(feature, {"function": feature})[name] = ms
        yield from rows.values()

    def tools(self):
        """What `export`, `review`, `evaluate` and `fit` do, from the outputs of `detect`, with no start-up."""
        method, rows = self.methods[0], {}
        model = torchsal.load(method, weights=self.weights(method)).to(self.device)

        for name, paths in self.photos.items():
            photos, made = make_photos(self.folder / f"four {name}", SIZES[name], 4, paths), self.folder / f"of {name}"
            for kind in "objects", "mask", "map":
                save_outputs(model, self.device, photos[0].parent, made / kind, kind)
            export = Export(Labels(made / "objects"), raise_error, 0, None, False)
            quick = {
                "export --coco": lambda at, export=export: write_coco(export, at / "coco.json"),
                "export --yolo --polygons": lambda at, export=export: write_yolo(export, at / "yolo", True),
                "review -o": lambda at: write_sheet(at / "objects", at / "page.html", 300, None, False, raise_error),
                "evaluate": lambda at: torchsal.evaluate(at / "mask", at / "map"),
            }
            times, start = race(quick, [made] * 2), clock()
            self.bound(torchsal.fit, method)(photos[0].parent, made / "mask", cache=made / "cache")
            for tool, ms in (times | {"fit": (clock() - start) * 1000}).items():
                rows.setdefault(tool, {"tool": tool})[name] = ms / len(photos)
        yield from rows.values()

    def bare_files(self):
        """From a 24 MP file to a PNG, against bare Pillow and the bare network for the same pixels."""
        method, paths = self.methods[0], self.photos["24 MP"]
        predictor = torchsal.load(method, weights=self.weights(method)).to(self.device).predictor
        precision = predictor.precision.split()[0]
        network = self.bare(BARE[method.split("-")[0]], precision)
        for kind, picture in {
            "map": lambda path: predict_one(predictor, self.device, path).levels,
            "cutout": self.bound(torchsal.cutout, method),
        }.items():
            pictures = {path: picture(path) for path in paths}

            def bare(path, pictures=pictures):
                Image.open(path).load()
                network(None)
                pictures[path].save(io.BytesIO(), "PNG", compress_level=1, compress_type=zlib.Z_RLE)

            times = race(
                {"ms": lambda path, draw=picture: encode(draw(path), "png", Stamp("map")), "bare ms": bare}, paths
            )
            yield {"output": kind} | times | {"ratio": times["ms"] / times["bare ms"]}

    def onnx(self):
        """In onnxruntime on the CPU, as rembg runs: a 400 x 300 photo to its map, against bare U²-Net."""
        import onnxruntime

        def call(path, pixels):
            session = onnxruntime.InferenceSession(path)
            return lambda _: session.run(None, {session.get_inputs()[0].name: pixels})

        calls, photo = {}, torchsal.read_image(self.small[0])[None].contiguous().numpy()
        if importlib.util.find_spec("backgroundremover"):
            from backgroundremover.u2net.u2net import U2NET

            images = torch.randn(1, 3, 320, 320)
            torch.onnx.export(U2NET().eval(), (images,), self.folder / "u2net.onnx", verbose=False)
            calls[PEER] = call(self.folder / "u2net.onnx", images.numpy())
        for method in (method for method in self.methods if method.startswith("dinov2")):
            export_onnx(self.folder / f"{method}.onnx", method, {"weights": self.weights(method)})
            calls[method] = call(self.folder / f"{method}.onnx", photo)
        # Not in turns: a session's threads spin after each call, which would slow whatever came next.
        times = {name: race({name: call}, self.small)[name] for name, call in calls.items()}
        for name, ms in times.items():
            yield {"method": name, "ms": ms, "U²-Net / it": times.get(PEER, np.nan) / ms}

    def others(self):
        """The methods that have a plain version or a peer, from a 400 x 300 file to its map."""
        from benchmarks import reference

        baselines = {"mr": reference.detect}
        if self.arguments.vgg19:
            baselines["paper"] = functools.partial(reference.detect, vgg=reference.load_vgg(self.arguments.vgg19))
        with contextlib.suppress(ImportError):
            import cv2
            from cv2.saliency import StaticSaliencySpectralResidual

            baselines["sr"] = lambda path: StaticSaliencySpectralResidual.create().computeSaliency(cv2.imread(path))
        for method, theirs in baselines.items():
            # Not in turns: SciPy's threads spin after each call, which would slow whatever came next.
            ours, theirs = (
                race({"": call}, self.small[:4])[""] for call in (self.bound(torchsal.detect, method), theirs)
            )
            yield {"method": method, "ms": ours, "baseline's ms": theirs, "times as fast": theirs / ours}

    def superpixels(self):
        """From 224 x 224 RGB to 196 superpixels. Recall is the share of mask edges within 2 pixels of a boundary."""

        def ours(image):
            pixels = torch.from_numpy(image).to(self.device).permute(2, 0, 1)[None].contiguous() / 255
            return torchsal.slic(blur(torchsal.to_lab(pixels), 1.0), 196)[0].cpu()

        calls = {"torchsal": ours}
        with contextlib.suppress(ImportError):
            from skimage.segmentation import slic

            calls["scikit-image"] = lambda image: slic(image, 196, 20, sigma=1, start_label=0)
            from fast_slic import Slic

            calls["fast-slic"] = lambda image: Slic(num_components=196, compactness=20, num_threads=1).iterate(image)

        def shrink(image):
            return np.array(image.resize((224, 224)))

        images = [shrink(Image.open(path)) for path in self.small]
        edges = [_boundaries(shrink(Image.fromarray(torchsal.read_mask(mask)))) for _, mask in self.labelled]
        for name, call in calls.items():
            near = [torch.max_pool2d(_boundaries(call(image)).float(), 5, 1, 2) for image in images[: len(edges)]]
            recall = np.mean([n[edge].mean() for n, edge in zip(near, edges, strict=True)]) if edges else None
            yield {"SLIC": name, "ms": race({name: call}, images)[name], "boundary recall": recall}

    def start(self):
        """Whole processes. One small photo goes to a new folder each time."""
        weights = ["--weights", self.weights("dinov2")] if self.weights("dinov2") else []

        def python(*arguments):
            subprocess.run([sys.executable, *arguments], capture_output=True, check=True)

        calls = {
            "--help": lambda _: python("-m", "torchsal", "--help"),
            "import torch": lambda _: python("-c", "import torch"),
            "one photo": lambda _: python(
                "-m", "torchsal", "detect", self.small[0], "-o", tempfile.mkdtemp(dir=self.folder), *weights
            ),
        }
        times = race(calls, [None] * 5)
        yield times | {"x import torch": times["one photo"] / times["import torch"]}


def _time_in_batches(model, batch, total):
    start = clock()
    for _ in range(total // len(batch)):
        model(batch)
    return (clock() - start) * 1000 / total


def _boundaries(labels):
    labels = torch.as_tensor(np.asarray(labels)).long()[None]
    return (labels.diff(dim=1, append=labels[:, -1:]) != 0) | (labels.diff(dim=2, append=labels[:, :, -1:]) != 0)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a data set's folder; by default the sample photos")
    parser.add_argument("--photos", type=int, default=12)
    for network in "dinov2", "dino", "vgg19":
        parser.add_argument(f"--{network}", help="its weights; by default from the hub")
    parser.add_argument("--methods", nargs="+", default=[*NETWORKS, "mr"], help="the first also times the features")
    parser.add_argument("--precisions", nargs="+", default=["float32", "auto"])
    parser.add_argument("--kinds", nargs="+", default=["map", "cutout", "objects"], help="what the command saves")
    parser.add_argument("--compile", nargs="*", default=[], help="the methods to time compiled too")
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args(argv)

    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(arguments, Path(folder))
        hardware = torch.cuda.get_device_name() if benchmark.on_gpu else f"CPU, {torch.get_num_threads()} threads"
        results = {"hardware": hardware, "torch": torch.__version__, "failed": []}
        print(f"{hardware}, torch {torch.__version__}")
        for name in arguments.sections:
            print(f"\n{getattr(benchmark, name).__doc__}\n")
            try:
                for row in getattr(benchmark, name)():
                    if name not in results:
                        print_row(*row, header=True)
                    results.setdefault(name, []).append(row)
                    print_row(
                        *(f"{cell:.4g}" if isinstance(cell, float | np.floating) else cell for cell in row.values())
                    )
            except Exception:  # one section's failure must not hide the others' results
                traceback.print_exc()
                results["failed"].append(name)
            if arguments.json:
                arguments.json.write_text(json.dumps(results, indent=1, default=float))
    return results


if __name__ == "__main__":
    sys.exit(bool(main()["failed"]))
