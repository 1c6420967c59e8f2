"""The text of a sweep's results."""

import re
import textwrap
from collections import Counter, defaultdict

from pumice.sweep._outcome import Outcome


def describe_failure(outcome: Outcome, repeat: str) -> str:
    lines = [outcome.description, outcome.failure, f"To repeat: {repeat}"]
    heading = f"{'WRONG' if outcome.is_wrong else 'FAILED'}: seed {outcome.seed}, {outcome.form}"
    return heading + "\n" + textwrap.indent("\n".join(filter(None, lines)), "  ") + "\n"


def _forms(outcomes: list[Outcome]) -> list[str]:
    kinds = defaultdict(list)
    for outcome in outcomes:
        kinds[outcome.kind].append(outcome)
    lines = [
        f"{'Form':16}{'Runs':>6}{'Dynamic':>9}{'Failed':>8}   Worst error (seed)  Of an element"
    ]
    for kind, runs in sorted(kinds.items()):
        whole = max(runs, key=lambda run: run.error)
        element = max(runs, key=lambda run: run.element_error)
        lines.append(
            f"{kind or 'none':16}{len(runs):6}{sum(run.is_dynamic for run in runs):9}"
            f"{sum(bool(run.failure) for run in runs):8}   "
            f"{f'{whole.error:.1e} ({whole.seed})':20}{element.element_error:.1e} ({element.seed})"
        )
    return lines


def _variants(outcomes: list[Outcome]) -> list[str]:
    kinds: dict[str, Counter[str]] = defaultdict(Counter)
    for outcome in outcomes:
        for variant in outcome.variants:
            kinds[re.sub(r" \d+(x\d+)+", "", variant)][variant] += 1
    lines = [f"{'Kernel':40}{'Uses':>6}{'Tiles':>7}"]
    return lines + [
        f"{kind:40}{uses.total():6}{len(uses):7}" for kind, uses in sorted(kinds.items())
    ]


def summarize(outcomes: list[Outcome], device: str, seconds: float) -> str:
    wrong = sum(run.is_wrong for run in outcomes)
    failed = [run.seed for run in outcomes if run.failure]
    lines = [*_variants(outcomes), "", *_forms(outcomes), ""]
    lines += [
        f"{len(outcomes)} runs of {len({run.seed for run in outcomes})} blocks in {seconds:.0f} s "
        f"on {device}.",
        f"{wrong} wrong, {len(failed) - wrong} failed otherwise. "
        f"{sum(run.used_cpu for run in outcomes)} fell back to the CPU, and "
        f"{sum(run.used_plainer_kernels for run in outcomes)} to plainer kernels.",
    ]
    if failed:
        lines.append(f"Seeds that failed: {' '.join(map(str, sorted(set(failed))))}")
    return "\n".join(lines)
