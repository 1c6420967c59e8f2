"""Checks the wheel that this Python has installed, or an archive, by using it from another folder.

digit_scores.txt is what PyTorch gives for the digits example. Exits with 1 if a check fails.
"""

import argparse
import json
import math
import os
import shutil
import struct
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
MODEL, DIGIT = ROOT / "examples/digits.pt2", ROOT / "examples/digit.npy"
SCORES = [float(line) for line in (ROOT / "release/digit_scores.txt").read_text().split()]
EXE = ".exe" if sys.platform == "win32" else ""
# Part of the name of each library that is in every package, whoever built it.
LIBRARIES = ["cli11", "eigen", "flatbuffers", "fmt", "glslang", "jpeg", "json", "png", "toml"]
LIBRARIES += ["libzip", "vulkan", "zlib"]


class Package(NamedTuple):
    command: Path
    licences: Path
    libraries: list[str]


def require(is_true: object, claim: str) -> None:
    if not is_true:
        sys.exit(f"FAILED: {claim}")
    print(f"ok: {claim}", flush=True)


def run(*words: object) -> str:
    done = subprocess.run(list(map(str, words)), stdout=subprocess.PIPE, errors="replace")
    if done.returncode != 0:
        sys.exit(f"{done.stdout}FAILED: status {done.returncode} from {done.args}")
    return done.stdout


def check_scores(scores: Sequence[float], who: str) -> None:
    error = math.dist(scores, SCORES) / math.hypot(*SCORES)
    require(error <= 1e-4, f"{who} matches PyTorch (error {error:.1e})")


def units_for(device: str) -> str:
    return "cpu_only" if device == "cpu" else "gpu_only"


def check_command(command: Path, devices: list[str]) -> None:
    for device in devices:
        loading = "--device", device, "--compute-units", units_for(device)
        run(command, "run", MODEL, "-i", DIGIT, "-o", "results", *loading)
        elements = Path("results/output_0.npy").read_bytes()[-4 * len(SCORES) :]
        check_scores(struct.unpack(f"<{len(SCORES)}f", elements), f"the command on {device}")


def check_matrix_tier(command: Path) -> None:
    run(
        command, "plan", MODEL, "--target", "nvidia-hopper", "--precision", "fp16", "--shaders", "."
    )
    compiled = b"".join(path.read_bytes() for path in Path().glob("*.spv"))
    require(b"SPV_KHR_cooperative_matrix" in compiled, "it compiles kernels for matrix units")


def check_licences(folder: Path, libraries: list[str]) -> None:
    names = " ".join(path.parts[len(folder.parts)] for path in folder.rglob("*") if path.is_file())
    missing = [name for name in ("LICENSE", "NOTICE", *libraries) if name not in names]
    require(not missing, f"it has its licences (missing: {', '.join(missing) or 'none'})")


def check_wheel(devices: list[str]) -> Package:
    import numpy

    import pumice

    for device in devices:
        model = pumice.load(MODEL, device=device, compute_units=units_for(device))
        check_scores(model(numpy.load(DIGIT))[0].tolist(), f"Python on {model.device}")
    command = Path(sysconfig.get_path("scripts"), f"pumice{EXE}")
    return Package(command, Path(pumice.__file__).with_name("licences"), [*LIBRARIES, "nanobind"])


def check_archive(archive: Path, devices: list[str]) -> Package:
    shutil.unpack_archive(archive, "unpacked")
    [prefix] = Path("unpacked").resolve().iterdir()
    os.environ["PATH"] = f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}"  # for the DLL
    for language, program in {"c": "classify_in_c", "cpp": "classify"}.items():
        places = (
            f"-DCMAKE_PREFIX_PATH={prefix}",
            f"-DCMAKE_RUNTIME_OUTPUT_DIRECTORY_RELEASE={Path.cwd()}",
        )
        source = ROOT / "examples" / language
        run("cmake", "-S", source, "-B", language, "-DCMAKE_BUILD_TYPE=Release", *places)
        run("cmake", "--build", language, "--config", "Release")
        for device in devices:
            printed = run(Path.cwd() / f"{program}{EXE}", MODEL, device)
            require("a 1, says" in printed, f"examples/{language} reads its digit on {device}")
    return Package(prefix / f"bin/pumice{EXE}", prefix / "share/pumice/licences", LIBRARIES)


def check_coreml() -> None:
    """The second file has two functions in one package."""
    for name in ("split.pte", "shared.pte"):
        path = ROOT / "tests/pte/coreml" / name
        plan = json.loads(
            run(sys.executable, "-m", "pumice.coreml", "--model_path", path, "--json")
        )
        counts = [model["summary"] for model in plan["models"]]
        is_placed = [
            each["unknown"] == 0 < each["ane"] + each["gpu"] + each["cpu"] for each in counts
        ]
        require(is_placed == [True, True], f"Core ML places both partitions of {name}: {counts}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--archive", type=lambda text: Path(text).resolve())
    parser.add_argument("--devices", nargs="+", default=["cpu"], help="cpu, or indices or names")
    parser.add_argument("--coreml", action="store_true", help="also the Core ML report, on a Mac")
    parser.add_argument(
        "--only-run", action="store_true", help="for a package that is not for release"
    )
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        os.chdir(scratch)
        os.environ["PUMICE_CACHE_DIR"] = str(Path(scratch, "cache"))
        if flags.archive:
            package = check_archive(flags.archive, flags.devices)
        else:
            package = check_wheel(flags.devices)
        check_command(package.command, flags.devices)
        if not flags.only_run:
            check_matrix_tier(package.command)
            check_licences(package.licences, package.libraries)
        if flags.coreml:
            check_coreml()
        os.chdir(ROOT)  # Windows cannot remove the working folder.


if __name__ == "__main__":
    main()
