"""Exports a block, runs it in each form, and judges the results."""

import copy
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

import pumice
from pumice._files import writing
from pumice.sweep._blocks import Block
from pumice.sweep._forms import Form
from pumice.sweep._outcome import Outcome
from pumice.sweep._reference import expected_results
from pumice.sweep.comparison import (
    BFLOAT16_TOLERANCE,
    FLOAT_TOLERANCE,
    HALF_TOLERANCE,
    compare,
    tolerance_of,
)

_TOLERANCES = {"fp32": FLOAT_TOLERANCE, "bf16": BFLOAT16_TOLERANCE, "bfloat16": BFLOAT16_TOLERANCE}


def dynamic_axes(block: Block) -> list[list[int]]:
    """For each input, the axes whose size differs between calls."""
    return [
        [axis for axis in range(given[0].dim()) if len({x.shape[axis] for x in given}) > 1]
        for given in zip(*block.calls, strict=True)
    ]


def save(program: Any, path: Path) -> None:
    program.example_inputs = None  # They would be most of the file.
    with writing(path) as file:  # On Windows, PyTorch cannot open every name.
        torch.export.save(program, file)


class Saved:
    """A block in a file, and what it should give."""

    def __init__(self, block: Block, dtype: torch.dtype, folder: Path) -> None:
        calls = [tuple(x.to(dtype) if x.is_floating_point() else x for x in c) for c in block.calls]
        self.block = Block(block.description, copy.deepcopy(block.module).to(dtype), calls)
        axes = dynamic_axes(block)
        shapes = tuple(dict.fromkeys(some, torch.export.Dim.DYNAMIC) for some in axes)
        program = torch.export.export(
            self.block.module, calls[0], dynamic_shapes=(shapes,) if any(axes) else None
        )
        self.path = folder / f"{dtype}.pt2"
        save(program, self.path)
        values = {node.name: node.meta.get("val") for node in program.graph.nodes}
        self.dtypes = [values[name].dtype for name in program.graph_signature.user_outputs]
        self._expected: dict[tuple[int | None, int | None], list[list[Tensor]]] = {}

    def expected(self, form: Form) -> list[list[Tensor]]:
        weights = form.weight_bits, form.group_size
        if weights not in self._expected:
            self._expected[weights] = expected_results(self.block, self.path, *weights)
        return self._expected[weights]


def run(saved: Saved, form: Form, device: str | None, outcome: Outcome) -> None:
    """Loads the block in one form, makes all its calls, and fills in `outcome`."""
    expected = saved.expected(form)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", ".* has no matrix units for bfloat16")
        model = pumice.load(saved.path, device=device, **form.options)
        results = [tree_leaves(model(*call)) for call in saved.block.calls]
        plan = model.plan().to_dict()
    tolerance = _TOLERANCES.get(form.precision, HALF_TOLERANCE)
    faults = []
    for call, (ours, theirs) in enumerate(zip(results, expected, strict=True)):
        for index, (y, wanted, dtype) in enumerate(zip(ours, theirs, saved.dtypes, strict=True)):
            limit = max(tolerance, tolerance_of(dtype))
            error, element_error, fault = compare(y, wanted, limit)
            if y.dtype != dtype:
                fault = f"the dtype is {y.dtype}, not {dtype}"
            if fault:
                faults.append(f"call {call}, output {index} {list(y.shape)}: {fault}")
            if limit == tolerance:
                outcome.error = max(outcome.error, error)
                outcome.element_error = max(outcome.element_error, element_error)
    outcome.is_wrong = bool(faults)
    faults += [f"warning: {warning.message}" for warning in warned]
    outcome.failure = "\n".join([*faults, *_read_plan(plan, outcome)])


def _read_plan(plan: dict[str, Any], outcome: Outcome) -> list[str]:
    """Notes which kernels ran. Gives a fault for ops that left the GPU with no need."""
    outcome.variants = [kernel["variant"] for kernel in plan["kernels"]]
    outcome.used_plainer_kernels = any("plainer kernel" in op["reason"] for op in plan["ops"])
    on_cpu = [op for op in plan["ops"] if op["unit"] == "cpu"]
    outcome.used_cpu = bool(on_cpu)
    needless = [op for op in on_cpu if "bind" not in op["reason"]]
    return [f"{op['op']} ran on the CPU: {op['reason']}" for op in needless[:1]]
