"""Runs one row of the op suite, checks it against eager PyTorch, and can time it."""

import argparse
import difflib
import importlib
import statistics
import sys
import time
from pathlib import Path

import torch

import pumice


def main() -> None:
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "python"))
    cases = importlib.import_module("op_cases").CASES
    support = importlib.import_module("support")

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "row", nargs="?", help="a row of tests/python/op_cases.py (default: list them)"
    )
    parser.add_argument("--seconds", type=float, default=0, help="time calls for this long")
    parser.add_argument("--plan", action="store_true", help="print where each op runs")
    for option in ("--device", "--compute-units", "--precision", "--target"):
        parser.add_argument(option, help="as for `pumice run`")
    options = vars(parser.parse_args())
    name, seconds, plan = (options.pop(key) for key in ("row", "seconds", "plan"))
    if name is None:
        print("\n".join(cases))
        return
    if name not in cases:
        nearest = ", ".join(difflib.get_close_matches(name, cases, cutoff=0))
        parser.error(f"no row is named {name}; the nearest are {nearest}")

    case = cases[name]
    options = support.MIXED | {key: value for key, value in options.items() if value}
    path = support.save(case.function, case.inputs, dynamic_shapes=case.dynamic_shapes)
    model = pumice.load(path, **options)
    if plan:
        print(model.plan())
    with torch.no_grad():
        expected = support.as_module(case.function)(*case.inputs)
    support.assert_matches(model(*case.inputs), expected, support.tolerance_for(options))
    print(f"{name} matches PyTorch on {model.device}")

    samples, deadline = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline:
        model(*case.inputs)
        samples.append(time.perf_counter() - start)
    if samples:
        print(f"median of {len(samples)} calls: {1e3 * statistics.median(samples):.3f} ms")


if __name__ == "__main__":
    main()
