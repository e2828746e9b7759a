"""Run the device tests and the speed benchmark offline, from local weights, and write one JSON file.

Each step is a process of its own with a time limit, so that a crash or a hang hides no other result. The most telling
come first. Without a GPU it rehearses on the CPU. A network whose weights are not given is left out.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MOST_SECONDS = 460
TAKES_DEVICE = re.compile(r"^def test_.*\bdevice\b.*:$", re.MULTILINE)
# Collecting the other files would import oracles that a GPU host need not have.
ON_EITHER_DEVICE = [
    str(path) for path in sorted(Path("tests").glob("test_*.py")) if TAKES_DEVICE.search(path.read_text())
]


def steps(arguments, on_gpu, scratch):
    """Yield each step's name, the most seconds that it may take, and its arguments to Python."""
    absent = " and not (dino and not dinov2)" * (not arguments.dino)

    def tests(files, words=""):
        selection = ("(cuda or test_gpu)" if on_gpu else "cpu") + absent + words
        return ["-m", "pytest", *files, "-q", "-m", "gpu_check", "-k", selection]

    def speed(*more):
        weights = [f"--{name}={path}" for name in ("dinov2", "dino", "vgg19") if (path := getattr(arguments, name))]
        return ["-m", "benchmarks.speed", *weights, "--json", scratch, "--precisions", "auto", *more]

    methods = "--methods", "dinov2", "dinov2-fast", "dinov2-fine", *["paper"] * bool(arguments.vgg19)
    if on_gpu:
        yield "agreement, synchronisation, graphs, the stream", 110, tests(["tests/test_gpu.py"], " and not True")
    yield "speed", 50, speed("--sections", "baselines", "module", *methods)
    yield "the command", 60, speed("--sections", "command", "--kinds", "map", *methods)
    yield "stages, autocast, shards, fit", 110, tests(ON_EITHER_DEVICE)
    yield "compiled speed", 160, speed("--sections", "module", "--methods", "mr", "--compile", "dinov2")
    if on_gpu:
        yield "the compiled stream", 100, tests(["tests/test_gpu.py"], " and True")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dinov2", required=True, help="DINOv2's weights")
    parser.add_argument("--dino", help="DINO's weights")
    parser.add_argument("--vgg19", help="VGG19's weights")
    parser.add_argument("--json", type=Path, default=Path("gpu-check.json"))
    arguments = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    for name in "dinov2", "dino", "vgg19":
        os.environ[f"TORCHSAL_{name.upper()}"] = os.path.abspath(path) if (path := getattr(arguments, name)) else ""
    import torch

    start, results = time.monotonic(), {}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder, "speed.json")
        for name, limit, command in steps(arguments, torch.cuda.is_available(), scratch):
            began = time.monotonic()
            print(f"\n== {name}", flush=True)
            try:
                status = subprocess.run(
                    [sys.executable, *command], timeout=min(limit, MOST_SECONDS - (began - start))
                ).returncode
            except subprocess.TimeoutExpired:
                status = "out of time"
            results[name] = {"status": status, "seconds": round(time.monotonic() - began)}
            if scratch.exists():
                results[name] |= json.loads(scratch.read_text())
                scratch.unlink()
            arguments.json.write_text(json.dumps(results, indent=1))
    print("\n" + "\n".join(f"{name}: {result['status'] or 'passed'}" for name, result in results.items()))
    sys.exit(any(result["status"] for result in results.values()))


if __name__ == "__main__":
    main()
