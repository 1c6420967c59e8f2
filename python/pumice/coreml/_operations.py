"""Lists a Core ML model's operations: from its files anywhere, or from Core ML on a Mac."""

import json
import platform
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import coremltools
from coremltools.models import compute_device, compute_plan
from google.protobuf.message import DecodeError

import pumice
from pumice.coreml._files import Source

_NOT_PLANNED = (
    "Core ML placed nothing in this function. Of a .mlmodelc it plans only the default one, "
    "so give the .mlpackage"
)
_UNITS = {
    compute_device.MLNeuralEngineComputeDevice: "ane",
    compute_device.MLGPUComputeDevice: "gpu",
    compute_device.MLCPUComputeDevice: "cpu",
}


@dataclass
class Operation:
    name: str
    op: str
    function: str
    unit: str = "unknown"
    reason: str = ""
    capable_units: list[str] = field(default_factory=list)
    cost: float | None = None
    """Core ML's estimate of its share of the function's work."""


def why_unplaced() -> str | None:
    """Why Core ML cannot be asked on this machine; None if it can."""
    version = platform.mac_ver()[0]
    if not version:
        return "only Apple's runtime knows the placement, and this is not a Mac"
    if tuple(map(int, version.split(".")[:2])) < (14, 4):
        return f"only Apple's runtime knows the placement, and macOS {version} predates 14.4"
    return None


def operations_of(source: Source, compute_units: str) -> list[Operation]:
    """Those that do work, in every function and nested block."""
    if reason := why_unplaced():
        found = list(_listed(source.path))
    else:
        reason = _NOT_PLANNED
        try:
            found = list(_placed(source, coremltools.ComputeUnit[compute_units.upper()]))
        except pumice.Error:
            raise
        except Exception as error:  # coremltools raises all kinds, and the base class too
            raise pumice.Error(f"Core ML cannot plan {source.name}: {error}") from error
    # In a function that was planned, an op with no device is one that is never dispatched.
    planned = {operation.function for operation in found if operation.reason}
    return [
        operation if operation.reason else replace(operation, reason=reason)
        for operation in found
        if source.function in (None, operation.function)
        and operation.op != "const"
        and (operation.reason or operation.function not in planned)
    ]


def _read_spec(path: Path) -> Any:
    try:
        if path.is_dir():
            manifest = json.loads((path / "Manifest.json").read_bytes())
            root = manifest["itemInfoEntries"][manifest["rootModelIdentifier"]]
            return coremltools.proto.Model_pb2.Model.FromString(
                (path / "Data" / root["path"]).read_bytes()
            )
        return coremltools.proto.Model_pb2.Model.FromString(path.read_bytes())
    except (OSError, LookupError, TypeError, ValueError, DecodeError) as error:
        raise pumice.Error(f"{path.name} is not a whole Core ML model: {error}") from error


def _listed(path: Path) -> Iterator[Operation]:
    return _in_compiled(path) if path.suffix == ".mlmodelc" else _in_spec(_read_spec(path), "")


def _nested(block: Any) -> Iterator[Any]:
    for operation in block.operations:
        yield operation
        for inner in operation.blocks:
            yield from _nested(inner)


def _first_output(operation: Any) -> str:
    return next((output.name for output in operation.outputs), "")


def _in_spec(spec: Any, prefix: str) -> Iterator[Operation]:
    kind = spec.WhichOneof("Type") or "unknown"
    if kind == "mlProgram":
        for name, function in sorted(spec.mlProgram.functions.items()):
            for operation in _nested(function.block_specializations[function.opset]):
                yield Operation(_first_output(operation), operation.type, prefix + name)
    elif kind.startswith("neuralNetwork"):
        yield from _in_network(getattr(spec, kind), prefix + "main")
    elif kind.startswith("pipeline"):
        pipeline = spec.pipeline if kind == "pipeline" else getattr(spec, kind).pipeline
        for number, model in enumerate(pipeline.models):
            yield from _in_spec(model, f"{prefix}model{number}.")
    else:
        raise pumice.Error(f"Core ML has no compute plan for a model of type {kind}")


def _in_network(network: Any, function: str) -> Iterator[Operation]:
    for layer in network.layers:
        kind = layer.WhichOneof("layer") or "unknown"
        yield Operation(layer.name, "const" if kind.startswith("loadConstant") else kind, function)
        branch, loop = layer.branch, layer.loop
        if kind in ("branch", "loop"):
            for inner in (
                branch.ifBranch,
                branch.elseBranch,
                loop.conditionNetwork,
                loop.bodyNetwork,
            ):
                yield from _in_network(inner, function)


def _in_compiled(path: Path) -> Iterator[Operation]:
    """A compiled ML program keeps its operations as text, one on each line."""
    texts = sorted(path.rglob("model.mil"))
    if not texts:
        raise pumice.Error(
            f"{path.name} has no model.mil, so only Core ML on a Mac can read it. "
            "Give the .mlpackage that it was compiled from"
        )
    for text in texts:
        function, prefix = "", "".join(f"{part}." for part in text.parent.relative_to(path).parts)
        for line in text.read_text(errors="replace").splitlines():
            head, _, rest = line.partition("(")
            if header := re.match(r"\s*func (\w+)", head):
                function = prefix + header[1]
            elif function and ("=" in head or (rest.endswith(";") and head.strip().isidentifier())):
                outputs, _, op = head.rpartition("=")
                names = re.findall(r"[>\w] (\w+)(?=, | $)", outputs)
                yield Operation(names[0] if names else "", op.strip(), function)


def _placed(source: Source, units: Any) -> Iterator[Operation]:
    """Core ML plans only a default function, so each becomes the "main" of a copy."""
    is_package = source.path.suffix == ".mlpackage"
    functions = sorted(_read_spec(source.path).mlProgram.functions) if is_package else []
    if functions in ([], ["main"]):
        yield from _planned(source.path, units)
        return
    for function in [source.function] if source.function else functions:
        with tempfile.TemporaryDirectory() as scratch:
            alone = Path(scratch) / "model.mlpackage"
            descriptor = coremltools.utils.MultiFunctionDescriptor()
            descriptor.add_function(str(source.path), function, "main")
            descriptor.default_function_name = "main"
            coremltools.utils.save_multifunction(descriptor, str(alone))
            yield from (replace(each, function=function) for each in _planned(alone, units))


def _planned(path: Path, units: Any) -> Iterator[Operation]:
    with tempfile.TemporaryDirectory() as scratch:
        compiled = str(path)
        if path.suffix != ".mlmodelc":
            compiled = coremltools.utils.compile_model(compiled, f"{scratch}/model.mlmodelc")
        plan = compute_plan.MLComputePlan.load_from_path(compiled, compute_units=units)
        yield from _in_plan(plan, plan.model_structure, "")


def _in_plan(plan: Any, structure: Any, prefix: str) -> Iterator[Operation]:
    if structure.program is not None:
        for name, function in sorted(structure.program.functions.items()):
            for operation in _nested(function.block):
                kind = operation.operator_name.rpartition(".")[2]  # without its opset, "ios18."
                cost = plan.get_estimated_cost_for_mlprogram_operation(operation)
                yield _with_usage(
                    Operation(
                        _first_output(operation), kind, prefix + name, cost=cost and cost.weight
                    ),
                    plan.get_compute_device_usage_for_mlprogram_operation(operation),
                )
    elif structure.neuralnetwork is not None:
        for layer in structure.neuralnetwork.layers:
            yield _with_usage(
                Operation(layer.name, layer.type, prefix + "main"),
                plan.get_compute_device_usage_for_neuralnetwork_layer(layer),
            )
    elif structure.pipeline is not None:
        for name, model in structure.pipeline.sub_models:
            yield from _in_plan(plan, model, f"{prefix}{name}.")
    else:
        raise pumice.Error("Core ML has no compute plan for a model of this type")


def _with_usage(operation: Operation, usage: Any) -> Operation:
    def unit_of(device: Any) -> str:
        return next((unit for kind, unit in _UNITS.items() if isinstance(device, kind)), "unknown")

    if usage is not None:
        operation.unit = unit_of(usage.preferred_compute_device)
        operation.capable_units = [unit_of(device) for device in usage.supported_compute_devices]
        operation.reason = "Core ML prefers it there"
    return operation
