"""The plan as a document in the form of `pumice plan --json`, and as text."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pumice.coreml._files import find_models
from pumice.coreml._operations import operations_of

Document = dict[str, Any]
_LABELS = {"ane": "ANE", "gpu": "GPU", "cpu": "CPU", "unknown": "unknown"}


def _summary(ops: list[Document]) -> dict[str, int]:
    counts = Counter(op["unit"] for op in ops)
    return {unit: counts[unit] for unit in _LABELS}


def make_plan(path: Path, compute_units: str) -> Document:
    models, ops = [], []
    with TemporaryDirectory() as scratch:
        for source in find_models(path, Path(scratch)):
            own = [
                {**asdict(operation), "model": source.name, "module_path": "", "module_type": ""}
                for operation in operations_of(source, compute_units)
            ]
            models.append({"name": source.name, "summary": _summary(own)})
            ops += own
    return {
        "format_version": 1,
        "file": str(path),
        "device": "Core ML",
        "compute_units": compute_units,
        "summary": {**_summary(ops), "partitions": len(models)},
        "models": models,
        "ops": ops,
    }


def _table(rows: Iterable[list[str]], alignment: str) -> list[str]:
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  " + "  ".join(map("{:{}{}}".format, row, alignment, widths)).rstrip() for row in rows
    ]


def _cost(ops: list[Document]) -> str:
    known = [op["cost"] for op in ops if op["cost"] is not None]
    return f"{sum(known):.1%}" if known else "-"


def _units_table(ops: list[Document]) -> list[str]:
    rows = [["unit", "ops", "share", "cost"]]
    for unit, label in _LABELS.items():
        own = [op for op in ops if op["unit"] == unit]
        if own or unit != "unknown":
            rows.append([label, str(len(own)), f"{len(own) / len(ops):.1%}", _cost(own)])
    return _table(rows, "<>>>")


def _types_table(ops: list[Document]) -> list[str]:
    groups = defaultdict(list)
    for op in ops:
        supported = ", ".join(_LABELS[unit] for unit in op["capable_units"]) or "-"
        groups[op["op"], _LABELS[op["unit"]], supported].append(op)
    ordered = sorted(groups.items(), key=lambda group: -len(group[1]))
    rows = ([str(len(own)), *key, _cost(own)] for key, own in ordered)
    return _table([["ops", "type", "unit", "supported on", "cost"], *rows], "><<<>")


def plan_text(plan: Document, show_non_ane: bool) -> str:
    """With `show_non_ane`, the types of op that are listed are only those not known to be there."""
    lines = [f"{plan['file']} on Core ML, compute units {plan['compute_units']}"]
    for model in plan["models"]:
        functions = defaultdict(list)
        for op in plan["ops"]:
            if op["model"] == model["name"]:
                functions[op["function"]].append(op)
        if not functions:
            lines += ["", f"{model['name']} has only constants."]
        for function, ops in functions.items():
            lines += ["", f"{model['name']}, function {function}", *_units_table(ops), ""]
            if show_non_ane:
                ops = [op for op in ops if op["unit"] != "ane"]
                unsure = any(op["unit"] == "unknown" for op in ops)
                heading = "Not known to be on the ANE:" if unsure else "Not on the ANE:"
                lines.append(f"  {heading if ops else 'Every op is on the ANE.'}")
            lines += _types_table(ops) if ops else []
    for reason in sorted({op["reason"] for op in plan["ops"] if op["unit"] == "unknown"}):
        lines += ["", f"Where the unit is unknown: {reason}."]
    # A model's own text must not drive the terminal.
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)
