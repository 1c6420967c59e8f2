"""Translates the shaders that are planned for `apple` to Metal, with MoltenVK's translator.

It fails if one does not translate, or has a function marked `optnone`. SPIRV-Cross makes a call of
such a function from each precise operation, which is many times slower. The Metal is not compiled.
The exit status is 0 if all is well, 1 if not, and 77 if SPIRV-Cross cannot be fetched.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from . import debian, models
from .models import Case

CASES = [
    Case("resnet18", "fp16"),
    Case("vit"),
    Case("selection"),
    Case("sequences"),
    # Low-bit weights are decoded in the inner loops of both kinds of product.
    Case("llama_prompt", weights="int8"),
    Case("llama_prompt", "fp16", "int4"),
    Case("llama_decode", weights="int8"),
    Case("llama_decode", "fp16", "int4"),
    Case("llama_decode", "fp16"),
    # A later MoltenVK offers the tiers of these targets too.
    Case("bert", "fp16", "int4", target="mali"),
    Case("upscaler", "fp16", target="adreno"),
]


def plan(case: Case, folder: Path) -> list[str]:
    """Writes the shaders, and gives the kernels' variants."""
    flags = [f"--{name}={value}" for name, value in ({"target": "apple"} | case.options).items()]
    words = ["pumice", "plan", str(case.file), "--json", f"--shaders={folder}"]
    document = json.loads(subprocess.check_output([*words, *flags]))
    return [kernel["variant"] for kernel in document["kernels"]]


def fault_of(shader: Path, tree: debian.Tree) -> str:
    words = [tree.path / "usr/bin/spirv-cross", "--msl", "--msl-version", "30100", shader]
    done = subprocess.run([*tree.loader(), *map(str, words)], capture_output=True, text=True)
    if done.returncode != 0 or "kernel void" not in done.stdout:
        return f"does not translate: {done.stderr.strip()}"
    return "has a function marked optnone" if "optnone" in done.stdout else ""


def main() -> int:
    argparse.ArgumentParser("platforms/metal", description=__doc__).parse_args()
    tree = debian.unpack("spirv-cross", "unstable", ["spirv-cross"])
    models.export()
    faults, variants, seen = [], [], set()
    for case in CASES:
        with tempfile.TemporaryDirectory() as folder:
            variants += plan(case, Path(folder))
            for shader in sorted(Path(folder).glob("*.spv")):
                if (code := shader.read_bytes()) not in seen and (fault := fault_of(shader, tree)):
                    faults.append(f"{shader.name} of {case} {fault}")
                seen.add(code)
    missed = models.unreached(models.PLAIN_KERNELS, variants)
    faults += [f"no model has a {kind} kernel" for kind in missed]
    for fault in faults:
        print(f"FAILED: {fault}", file=sys.stderr)
    print(f"{len(seen)} distinct shaders for Metal, {len(faults)} faults")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
