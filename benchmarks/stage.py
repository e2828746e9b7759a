"""Bundle what `gpu_check` needs on a machine with PyTorch and no network: wheels, and DINOv2 in half precision."""

import argparse
import subprocess
import sys
from pathlib import Path

from safetensors.torch import load_file, save_file

from torchsal.features.vit import DINOV2
from torchsal.io.weights import fetch


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python", default="3.12", help="the other machine's version")
    arguments = parser.parse_args()

    platforms = [f"--platform=manylinux_2_{glibc}_x86_64" for glibc in (17, 28)]
    target = ["--only-binary=:all:", f"--python-version={arguments.python}", *platforms, "-d", arguments.folder]
    # Resolving kornia's and timm's needs would fetch torch again.
    for wanted in (
        ["--no-deps", "kornia", "kornia_rs", "timm", "lazy_loader", "pycocotools", "webdataset", "braceexpand"],
        ["typer"],
    ):
        subprocess.run([sys.executable, "-m", "pip", "download", "-q", *target, *wanted], check=True)
    halves = {key: tensor.half() for key, tensor in load_file(fetch(DINOV2.hub)).items()}
    save_file(halves, arguments.folder / "dinov2.safetensors")

    size = sum(path.stat().st_size for path in arguments.folder.iterdir()) / 2**20
    print(f"{size:.0f} MiB. On the other machine, from the checkout:")
    print(f"python -m pip install -q --no-index --no-deps --target /tmp/site {arguments.folder}/*.whl")
    print(f"PYTHONPATH=/tmp/site python -m benchmarks.gpu_check --dinov2 {arguments.folder}/dinov2.safetensors")


if __name__ == "__main__":
    main()
