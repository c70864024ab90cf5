"""Packs the GPU check for a machine that has torch and NumPy, and no network.

The archive holds this package, the check, and the wheels of all else that they import, unpacked.
Nothing is installed on that machine: `tar xf gpu-check.tar.xz && sh gpu-check/run`.
"""

import argparse
import importlib.metadata
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
NEEDED = (
    "charset-normalizer",
    "filelock",
    "gymnasium",
    "peft",
    "psutil",
    "pyarrow",
    "pydantic",
    "python-dateutil",
    "ruamel.yaml",
    "tenacity",
    "tensordict",
    # The machine's own is often too old for us.
    "transformers",
)
ON_THE_MACHINE = {"torch", "numpy"}
UNUSED = ("pyarrow/*flight*", "pyarrow/include", "pyarrow/tests", "hf_xet*")
"""Large parts of the wheels that the check never loads."""
MOST_BYTES = 60 * 2**20
RUN = """#!/bin/sh
here=$(cd "$(dirname "$0")" && pwd)
python=${{PYTHON:-python3}}
found="$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])') $(uname -m)"
if [ "$found" != "{python} {machine}" ]; then
    set -- $found
    echo "error: this bundle is for Python {python} on {machine}, and $python is $1 on $2." >&2
    echo "Set PYTHON, or run: make gpu-bundle BUNDLE='--python $1 --machine $2'" >&2
    exit 1
fi
PYTHONPATH="$here/packages" exec "$python" "$here/check.py" "$@"
"""


def pinned_packages() -> list[str]:
    """`NEEDED` and all that those require, at the versions that are installed here."""
    versions: dict[str, str] = {}
    waiting = list(NEEDED)
    while waiting:
        name = canonicalize_name(waiting.pop())
        if name in versions or name in ON_THE_MACHINE:
            continue
        versions[name] = importlib.metadata.version(name)
        for requirement in map(Requirement, importlib.metadata.requires(name) or ()):
            if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
                waiting.append(requirement.name)
    return [f"{name}=={version}" for name, version in sorted(versions.items())]


def unpack_wheels(folder: Path, python: str, machine: str) -> None:
    platforms = [f"--platform=manylinux{glibc}_{machine}" for glibc in ("2014", "_2_17", "_2_28")]
    options = ["--quiet", "--no-deps", "--no-compile", "--only-binary=:all:", *platforms]
    command = [sys.executable, "-m", "pip", "install", *options, f"--python-version={python}"]
    if subprocess.run([*command, f"--target={folder}", *pinned_packages()]).returncode:
        sys.exit(f"error: pip could not get the wheels for Python {python} on {machine}")
    for path in [path for pattern in UNUSED for path in folder.glob(pattern)]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    this_python = f"{sys.version_info.major}.{sys.version_info.minor}"
    parser.add_argument("--python", default=this_python, help="the other machine's, such as 3.12")
    parser.add_argument("--machine", default="x86_64", choices=("x86_64", "aarch64"))
    parser.add_argument("--out", type=Path, default=ROOT / "dist/gpu-check.tar.xz")
    options = parser.parse_args()

    options.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "gpu-check")
        unpack_wheels(folder / "packages", options.python, options.machine)
        # Prefect's flows and tasks are links in the package, and the check needs neither.
        left_out = shutil.ignore_patterns("__pycache__", "flows", "tasks")
        shutil.copytree(ROOT / "rllib_lite", folder / "packages/rllib_lite", ignore=left_out)
        for name in ("check.py", "built_model.py"):
            shutil.copy(Path(__file__).with_name(name), folder)
        (folder / "run").write_text(RUN.format(python=options.python, machine=options.machine))
        with tarfile.open(options.out, "w:xz", preset=3) as archive:
            archive.add(folder, folder.name)

    size = options.out.stat().st_size
    print(
        f"{options.out}: {size / 2**20:.1f} MiB, for Python {options.python} on {options.machine}"
    )
    print(f"There, run: tar xf {options.out.name} && sh gpu-check/run")
    if size > MOST_BYTES:
        sys.exit(f"error: that is more than {MOST_BYTES // 2**20} MiB")
    return 0


if __name__ == "__main__":
    sys.exit(main())
