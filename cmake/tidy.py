"""Runs clang-tidy on every unit of a build folder that holds the project's code, for ./dev."""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
GENERATED = ("build", ".dev")


def flags_of(command: str) -> list[str]:
    """The definitions and include paths, which clang shares with the build's compiler."""
    words = shlex.split(command)
    flags = [word for word in words if word.startswith(("-D", "-I", "-std"))]
    flags.append(f"-idirafter{sys.prefix}/include")  # which conda's compiler searches by itself
    return flags + [f"-isystem{words[i + 1]}" for i, word in enumerate(words) if word == "-isystem"]


def main(build: Path) -> int:
    sources = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        path = Path(entry["file"])
        is_own = path.is_relative_to(ROOT) and path.relative_to(ROOT).parts[0] not in GENERATED
        if is_own or path.parent.name == "Unity":
            sources.setdefault(path, flags_of(entry["command"]))
    # These are projects of their own, built against the installed library.
    outside = [f"-I{ROOT / 'include'}", f"-idirafter{sys.prefix}/include"]
    for path in [*ROOT.glob("examples/*/*.c*"), *ROOT.glob("tests/installed/*.cpp")]:
        sources[path] = [*outside, "-std=c99" if path.suffix == ".c" else "-std=c++20"]

    def tidy(path: Path) -> bool:
        command = ["clang-tidy", "--quiet", f"--config-file={ROOT / '.clang-tidy'}", path]
        done = subprocess.run([*command, "--", *sources[path]], capture_output=True, text=True)
        print(done.stdout, end="", flush=True)
        return done.returncode == 0

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return 0 if all(list(pool.map(tidy, sources))) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
