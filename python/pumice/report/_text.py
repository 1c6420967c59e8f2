"""What the owner is shown of a report."""

from typing import Any

_MOST_FAILURES = 5


def summarize(report: dict[str, Any]) -> str:
    lines = [f"Pumice {report['versions']['pumice']} on {report['device'] or 'no device'}"]
    for model in report["models"]:
        lines += ["", model["name"]]
        for timing in model["timings"]:
            label = f"  {timing['engine']:20}{timing['precision'].replace('model', 'fp32'):6}"
            if "failure" in timing:
                lines.append(f"{label}FAILED: {_gist(timing['failure'])}")
            else:
                figures = f"{timing['median_ms']:9.3f} ms  error {timing['error']:.1e}"
                lines.append(f"{label}{figures}  {timing['device']}")
    if sweep := report["sweep"]:
        failures = sweep["failures"]
        counts = f"{sweep['runs']} runs of {sweep['blocks']} blocks, {len(failures)} failed"
        lines += ["", f"Sweep: {counts}"]
        lines += [f"  {x['repeat']}: {_gist(x['failure'])}" for x in failures[:_MOST_FAILURES]]
    lines.append("")
    lines += [f"FAILED: {x['part']}: {_gist(x['failure'])}" for x in report["errors"]]
    if report["unfinished"]:
        lines.append(f"Stopped during {report['unfinished']}.")
    else:
        lines.append("Everything passed." if report["passed"] else "Not everything passed.")
    # A redirected stream on Windows takes only its code page.
    return "\n".join(lines).encode("ascii", "backslashreplace").decode()


def _gist(failure: str) -> str:
    """A traceback ends with its message."""
    return failure.splitlines()[-1]
