"""Builds Pumice, and packs the command, the library, its headers and its CMake package."""

import argparse
import os
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SYSTEM = platform.system().lower().replace("darwin", "macos")


def cmake(*words: object) -> None:
    subprocess.run(["cmake", *map(str, words)], check=True)


def build(folder: Path) -> None:
    # The build machine's own choice may be lib64, where Debian's CMake does not look.
    cmake("-S", ROOT, "-B", folder, "-DCMAKE_INSTALL_LIBDIR=lib")
    cmake("--build", folder, "--config", "Release", "--parallel", os.cpu_count() or 1)


def pack(built: Path, output: Path) -> str:
    cache = (built / "CMakeCache.txt").read_text(encoding="utf-8")
    version = cache.partition("CMAKE_PROJECT_VERSION:STATIC=")[2].split()[0]
    name = f"pumice-{version}-{SYSTEM}-{platform.machine().lower()}"
    with tempfile.TemporaryDirectory() as scratch:
        install = "--install", built, "--config", "Release", "--prefix", Path(scratch, name)
        cmake(*install, "--strip")
        cmake(*install, "--component", "licences")
        kind = "zip" if SYSTEM == "windows" else "gztar"
        return shutil.make_archive(str(output.resolve() / name), kind, scratch, name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the folder to write the archive in")
    parser.add_argument("--built", type=Path, help="a finished build folder to use instead")
    flags = parser.parse_args()
    folder = flags.built or ROOT / "build/archive"
    if not flags.built:
        build(folder)
    print(pack(folder, flags.output))


if __name__ == "__main__":
    main()
