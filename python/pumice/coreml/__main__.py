"""Shows where Core ML runs each op of a model: on the Neural Engine (ANE), the GPU or the CPU.

Only a Mac can say. Elsewhere the ops are listed with the unit "unknown".
"""

import argparse
import importlib.metadata
import importlib.util
import json
import logging
import re
import sys
import warnings
from pathlib import Path

import pumice
from pumice._command import exit_status


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m pumice.coreml", description=__doc__)
    parser.add_argument(
        "--model_path",
        "--model-path",
        type=Path,
        required=True,
        help="a .pte, .mlpackage or .mlmodelc",
    )
    parser.add_argument(
        "--compute_units",
        "--compute-units",
        choices=["all", "cpu_and_ne", "cpu_and_gpu", "cpu_only"],
        default="cpu_and_ne",
        help="what Core ML may use (default: %(default)s)",
    )
    parser.add_argument(
        "--show_non_ane",
        "--show-non-ane",
        action="store_true",
        help="list the ops that are off the ANE",
    )
    parser.add_argument("--json", action="store_true", help="print every op, as JSON")
    options = parser.parse_args(arguments)
    return exit_status(lambda: _report(options))


def _require_coremltools() -> None:
    """Releases before 8.2 cannot compile a model from its path."""
    is_there = importlib.util.find_spec("coremltools") is not None
    version = importlib.metadata.version("coremltools") if is_there else "none"
    if [int(number) for number in re.findall(r"\d+", version)[:2]] < [8, 2]:
        raise pumice.Error(
            f"this needs coremltools 8.2 or later, and found {version}: "
            "pip install 'pumice[coreml]'"
        )


def _report(options: argparse.Namespace) -> int:
    _require_coremltools()
    # Importing it warns of each converter and native library that it lacks.
    logging.getLogger("coremltools").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from pumice.coreml._report import make_plan, plan_text

    plan = make_plan(options.model_path, options.compute_units)
    print(json.dumps(plan, indent=2) if options.json else plan_text(plan, options.show_non_ane))
    return 0


if __name__ == "__main__":
    sys.exit(main())
