"""Measures how often `pumice compare` raises a false alarm, and how often it misses a slowdown.

Each run is compared with the latest run of the unchanged model. The planted slowdown is real work:
a tenth more layers. That also adds dispatches, so only a time that is judged slower counts as
catching it. Other arguments go to `pumice bench`.
"""

import argparse
import json
import statistics
import subprocess
from pathlib import Path
from typing import Any

LAYERS = {"usual": 40, "slow": 44}


def export(layers: int, path: Path) -> None:
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential()
    for _ in range(layers):
        model.extend([torch.nn.Conv2d(32, 32, 3, padding=1), torch.nn.ReLU()])
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.export.save(torch.export.export(model.eval(), (torch.randn(1, 32, 14, 14),)), path)


def compare(baseline: Path, results: Path) -> Any:
    done = subprocess.run(["pumice", "compare", baseline, results, "--json"], capture_output=True)
    if done.returncode > 1:
        raise RuntimeError(done.stderr.decode())
    return json.loads(done.stdout)


def times_of(comparison: Any) -> list[Any]:
    return [metric for metric in comparison["models"][0]["metrics"] if "p_value" in metric]


def report(title: str, comparisons: list[Any]) -> None:
    for metrics in zip(*map(times_of, comparisons), strict=True):
        changes = [metric["change"] for metric in metrics]
        flagged = sum(metric["verdict"] == "slower" for metric in metrics)
        print(
            f"{title}, {metrics[0]['metric']}: {statistics.median(changes):+.1%} at the median, "
            f"from {min(changes):+.1%} to {max(changes):+.1%}; judged slower {flagged} times"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--folder", type=Path, default=Path("build/gate"))
    parser.add_argument("--slowdowns", type=int, default=20, help="and twice as many usual runs")
    arguments, for_bench = parser.parse_known_args()
    for kind, layers in LAYERS.items():
        if not (arguments.folder / kind / "model.pt2").exists():
            export(layers, arguments.folder / kind / "model.pt2")

    comparisons: dict[str, list[Any]] = {kind: [] for kind in LAYERS}
    baseline = None
    for run, kind in enumerate(["usual", *["usual", "slow", "usual"] * arguments.slowdowns]):
        results = arguments.folder / kind / f"{run}.json"
        bench = ["pumice", "bench", results.with_name("model.pt2"), "-o", results, *for_bench]
        subprocess.run(bench, check=True, stdout=subprocess.DEVNULL)
        if baseline:
            comparisons[kind].append(compare(baseline, results))
        if kind == "usual":
            baseline = results

    usual, slow = comparisons["usual"], comparisons["slow"]
    report("Unchanged", usual)
    report("Planted", slow)
    caught = sum(any(time["verdict"] == "slower" for time in times_of(one)) for one in slow)
    print(f"False alarms: {sum(not one['passed'] for one in usual)} of {len(usual)}")
    print(f"Slowdowns caught: {caught} of {len(slow)}")


if __name__ == "__main__":
    main()
