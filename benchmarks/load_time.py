"""Times loading a model with an empty cache and with a full one, device creation aside."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pumice

DIGITS = Path(__file__).parents[1] / "examples" / "digits.pt2"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--precision", default="fp16")
    parser.add_argument("--device")
    parser.add_argument("--once", metavar="LABEL", help="time one load, in this process")
    settings = parser.parse_args()
    if settings.once:
        pumice.load(DIGITS, device=settings.device)  # This creates the device.
        start = time.perf_counter()
        model = pumice.load(settings.model, precision=settings.precision, device=settings.device)
        print(f"{settings.once}: {time.perf_counter() - start:.2f} s on {model.device}")
        return
    with tempfile.TemporaryDirectory() as cache:
        # The drivers' own caches are off, so that cold is cold, and warm is Pumice's doing.
        caches = {"__GL_SHADER_DISK_CACHE": "0", "MESA_SHADER_CACHE_DISABLE": "true"}
        environment = os.environ | caches | {"PUMICE_CACHE_DIR": cache}
        for label in ("cold", "warm"):
            subprocess.run(
                [sys.executable, *sys.argv, "--once", label], env=environment, check=True
            )


if __name__ == "__main__":
    main()
