"""Fits the costs by which the compiler ranks tiles to a device, and writes its profile.

    python benchmarks/fit_costs.py -o card.json --precision fp16
    pumice run model.pt2 --precision fp16 --target card.json

It times tiles, then searches for the costs under which the fast ones rank first. A problem's regret
is the time of the tile that ranks first, over the least time of any. Every fourth problem is held
out of the search. Only costs that rank the model's tiles change, so for another precision run it
again, with `--target card.json --device 0`.

Other flags go to `pumice`, as for `pumice run`.
"""

import argparse
import json
import math
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

Costs = dict[str, float]
# By problem and then by tile, each as `pumice tiles` numbers them.
Times = dict[int, dict[int, float]]

HELD_OUT_EVERY = 4
# Each fit is followed by timing the tiles that it prefers, which may be ones that it has not seen.
FITS = 3
STEPS = (3, 1.7, 1.3)
# The regret of the first tile alone is flat nearly everywhere, so the search weighs the next too.
RANK_WEIGHTS = [0.7**rank for rank in range(8)]
# A cost stays as it is unless moving it gains more than noise would.
LEAST_GAIN = 0.001


class Tiles:
    """The compiler's ranking and the device's times. tools/check/tile_server.h has the protocol."""

    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self._process = process
        greeting = self._reply()
        self.profile: dict[str, Any] = greeting["profile"]
        self.names: list[str] = [problem["name"] for problem in greeting["problems"]]
        self.counts: list[int] = [problem["tiles"] for problem in greeting["problems"]]

    def rank(self, costs: Costs, most: int, among: Times | Sequence[int]) -> dict[int, list[int]]:
        """The first tiles of some problems: of all that they have, or of those with times."""
        wanted: list[list[int] | None] = [[] for _ in self.names]
        for problem in among:
            wanted[problem] = list(among[problem]) if isinstance(among, dict) else None
        rankings = self._ask({"costs": costs, "most": most, "among": wanted})
        return {problem: rankings[problem] for problem in among}

    def time(self, tiles: dict[int, int]) -> dict[int, float]:
        """Microseconds, for a tile of each problem. Empty if any of them is wrong."""
        times = self._ask({"time": [tiles.get(problem) for problem in range(len(self.names))]})
        return {problem: times[problem] for problem in tiles} if times else {}

    def _ask(self, request: dict[str, Any]) -> Any:
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return self._reply()

    def _reply(self) -> Any:
        assert self._process.stdout
        line = self._process.stdout.readline()
        if not line:
            sys.exit(self._process.wait() or 1)  # It has said why.
        return json.loads(line)


@contextmanager
def tiles_of(model: Path, flags: Sequence[str]) -> Iterator[Tiles]:
    command = ["pumice", "tiles", str(model), *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as it:
        yield Tiles(it)


def scaled(costs: Costs, name: str, factor: float) -> Costs:
    return {**costs, name: float(f"{costs[name] * factor:.3g}")}


def find_what_matters(tiles: Tiles) -> tuple[list[str], list[int]]:
    """The costs that order some problem's tiles, and those problems."""
    far, compared = 16, 32
    costs, everything = tiles.profile["costs"], range(len(tiles.names))
    usual = tiles.rank(costs, compared, everything)
    names: set[str] = set()
    problems: set[int] = set()
    for name in costs:
        for factor in (far, 1 / far):
            rankings = tiles.rank(scaled(costs, name, factor), compared, everything)
            if moved := {problem for problem in everything if rankings[problem] != usual[problem]}:
                names.add(name)
                problems |= moved
                break
    return sorted(names), sorted(problems)


def loss(tiles: Tiles, costs: Costs, times: Times) -> float:
    return statistics.fmean(
        sum(
            weight * math.log(times[problem][tile] / min(times[problem].values()))
            for weight, tile in zip(RANK_WEIGHTS, ranking, strict=False)
        )
        / sum(RANK_WEIGHTS)
        for problem, ranking in tiles.rank(costs, len(RANK_WEIGHTS), times).items()
    )


def fit(tiles: Tiles, costs: Costs, names: Sequence[str], times: Times) -> Costs:
    """Moves one cost at a time while that helps, in ever smaller steps."""
    least = loss(tiles, costs, times)
    for step in STEPS:
        for name in names:
            for factor in (step, 1 / step):
                start = costs
                while (found := loss(tiles, tried := scaled(costs, name, factor), times)) < (
                    least - LEAST_GAIN
                ):
                    costs, least = tried, found
                if costs is not start:
                    break
    return costs


def time_once(tiles: Tiles, chosen: dict[int, int], times: Times) -> bool:
    """Keeps each tile's least time, since a GPU has slow spells."""
    found = tiles.time(chosen)
    for problem, microseconds in found.items():
        own = times.setdefault(problem, {})
        own[chosen[problem]] = min(microseconds, own.get(chosen[problem], math.inf))
    return bool(found)


def explore(tiles: Tiles, costs: Costs, times: Times, seconds: float) -> None:
    """Times new tiles: the next in rank, and in turn one that is drawn from further down."""
    deadline, draw = time.monotonic() + seconds, random.Random(0)
    untried = {
        problem: [tile for tile in ranking if tile not in times[problem]]
        for problem, ranking in tiles.rank(costs, max(tiles.counts), list(times)).items()
    }
    goes_far = False
    while any(untried.values()):
        chosen = {
            problem: rest.pop(int(len(rest) ** draw.random()) - 1 if goes_far else 0)
            for problem, rest in untried.items()
            if rest
        }
        if not time_once(tiles, chosen, times):
            print("a round gave a wrong result or did not compile", file=sys.stderr)
        goes_far = not goes_far
        if time.monotonic() >= deadline:
            break


def time_first_choices(
    tiles: Tiles, tables: Sequence[Costs], times: Times
) -> list[dict[int, float]]:
    """Under each table, in turns. They are timed afresh, since a fit favours lucky times."""
    turns = 3
    choices = [
        {problem: first for problem, (first,) in tiles.rank(costs, 1, list(times)).items()}
        for costs in tables
    ]
    fresh: Times = {}
    for chosen in choices * turns:
        if not time_once(tiles, chosen, fresh):
            sys.exit("the tiles that rank first gave a wrong result or did not compile")
    for problem, own in fresh.items():
        times[problem] |= own
    return [{problem: fresh[problem][tile] for problem, tile in each.items()} for each in choices]


def report(tiles: Tiles, fitted: Costs, times: Times, held_out: Sequence[int]) -> None:
    costs = tiles.profile["costs"]
    before, after = time_first_choices(tiles, [costs, fitted], times)
    least = {problem: min(own.values()) for problem, own in times.items()}
    print("  before us   after us   least us  tiles  problem")
    for problem in times:
        figures = "".join(f"{each[problem]:11.1f}" for each in (before, after, least))
        mark = " (held out)" if problem in held_out else ""
        print(f"{figures}{len(times[problem]):7}  {tiles.names[problem].split(';')[0]}{mark}")
    for name in costs:
        if fitted[name] != costs[name]:
            print(f"{name}: {costs[name]:g} to {fitted[name]:g}")
    seen = [problem for problem in times if problem not in held_out]
    for label, problems in (("fitted", seen), ("held-out", held_out)):
        if problems:
            was, now = (
                statistics.geometric_mean(first[problem] / least[problem] for problem in problems)
                for first in (before, after)
            )
            print(f"Regret of {len(problems)} {label} problems: {was:.3f} before, {now:.3f} after.")


def fit_profile(tiles: Tiles, seconds: float) -> dict[str, Any]:
    names, problems = find_what_matters(tiles)
    if not problems:
        sys.exit("no cost ranks the tiles of this model. It needs a product or attention")
    held_out = problems[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY]
    costs = tiles.profile["costs"]
    times: Times = {}
    if not time_once(tiles, dict.fromkeys(problems, 0), times):
        sys.exit("the tiles that rank first gave a wrong result or did not compile")
    for _ in range(FITS):
        explore(tiles, costs, times, seconds / FITS)
        seen = {problem: own for problem, own in times.items() if problem not in held_out}
        costs = fit(tiles, costs, names, seen)
    report(tiles, costs, times, held_out)
    return {**tiles.profile, "costs": costs}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("-o", "--output", type=Path, required=True, help="the profile to write")
    parser.add_argument("--model", type=Path, help="default: that of export_problems.py")
    parser.add_argument("--seconds", type=float, default=20, help="for timing tiles (default: 20)")
    settings, flags = parser.parse_known_args()
    if not settings.output.parent.is_dir():
        parser.error(f"there is no folder {settings.output.parent}")
    with tempfile.TemporaryDirectory() as folder:
        model = settings.model or Path(folder) / "problems.pt2"
        if not settings.model:
            import export_problems  # Only this needs PyTorch.

            export_problems.export(model)
        with tiles_of(model, flags) as tiles:
            profile = fit_profile(tiles, settings.seconds)
    document = {"format_version": 1, "devices": [profile]}
    settings.output.write_text(json.dumps(document, indent=2) + "\n")
    print(f"Wrote the profile of {profile['name']} to {settings.output}.")


if __name__ == "__main__":
    main()
