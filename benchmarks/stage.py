"""Bundle `gpu_check` for a host with no network, Python 3.12, torch 2.11 and what else gpu-host.txt lists.

The bundle holds the wheels that such a host lacks, DINOv2 in half precision, and the code in 3.12's syntax.
"""

import argparse
import ast
import lzma
import subprocess
import sys
import zipfile
from pathlib import Path

from safetensors.torch import load_file, save

from torchsal.features.vit import DINOV2
from torchsal.io.weights import fetch

ROOT = Path(__file__).parent.parent
HOST_PYTHON = 3, 12
CODE = "torchsal", "tests", "benchmarks", "examples", "recipes"
WHEELS = "kornia", "kornia_rs", "lazy_loader", "pycocotools", "webdataset", "braceexpand"
# Told that values are two bytes long, LZMA finds the pattern in their exponents.
FOR_HALVES = [{"id": lzma.FILTER_LZMA2, "preset": 0, "lc": 0, "lp": 1, "pb": 1}]
CHECK = f"""\
# Run this from the checkout. It works on a copy, and writes gpu-check.json here unless it is given --json.
set -e
python=${{PYTHON:-python3}} bundle=$(cd "$(dirname "$0")" && pwd) checkout=$PWD copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cp -r {" ".join(CODE)} samples pyproject.toml "$copy"
"$python" -m zipfile -e "$bundle/code.zip" "$copy"
"$python" -m pip install -q --no-index --no-deps --target "$copy/site" "$bundle"/*.whl
"$python" -c 'import lzma, sys; sys.stdout.buffer.write(lzma.open(sys.argv[1]).read())' \\
  "$bundle/dinov2.safetensors.xz" > "$copy/dinov2.safetensors"
cd "$copy"
export PYTHONPATH="$copy:$copy/site"
"$python" -m benchmarks.gpu_check --dinov2 dinov2.safetensors --json "$checkout/gpu-check.json" "$@"
"""


def for_the_host(source):
    """Defer a module's annotations, as 3.14 does. Unparsing puts the brackets back in `except A, B`."""
    module, future = ast.parse(source), ast.ImportFrom("__future__", [ast.alias("annotations")], 0)
    module.body.insert(ast.get_docstring(module) is not None, future)
    ast.parse(rewritten := ast.unparse(module), feature_version=HOST_PYTHON)
    return rewritten + "\n"


def write_code(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as code:
        for file in (file for folder in CODE for file in sorted((ROOT / folder).rglob("*.py"))):
            name, source = file.relative_to(ROOT).as_posix(), for_the_host(file.read_text(encoding="utf-8"))
            code.writestr(name, source + "import benchmarks.backports\n" * (name == "torchsal/__init__.py"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)

    platforms = [f"--platform=manylinux_2_{glibc}_x86_64" for glibc in (17, 28)]
    target = ["--only-binary=:all:", "--python-version={}.{}".format(*HOST_PYTHON), *platforms, "-d", folder]
    # Resolving kornia's needs would fetch torch again.
    subprocess.run([sys.executable, "-m", "pip", "download", "-q", "--no-deps", *target, *WHEELS], check=True)
    halves = {key: tensor.half() for key, tensor in load_file(fetch(DINOV2.hub)).items()}
    (folder / "dinov2.safetensors.xz").write_bytes(lzma.compress(save(halves), filters=FOR_HALVES))
    write_code(folder / "code.zip")
    (folder / "check.sh").write_text(CHECK)

    size = sum(path.stat().st_size for path in folder.iterdir()) / 2**20
    print(f"{size:.0f} MiB. On the host, from the checkout: sh {folder}/check.sh")


if __name__ == "__main__":
    main()
