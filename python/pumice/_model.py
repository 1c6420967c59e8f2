import json
import os
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

from pumice import _arrays, _core
from pumice._nesting import CallingConvention
from pumice._plan import Plan

Path = str | os.PathLike[str]
Option = str | int | os.PathLike[str] | Iterable[str] | None


class TensorInfo(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    """-1 where a size is dynamic."""


def _option_texts(options: dict[str, Option]) -> dict[str, list[str]]:
    texts = {}
    for name, value in options.items():
        if isinstance(value, str) and name.endswith("list"):
            texts[name] = [entry.strip() for entry in value.split(",")]
        elif isinstance(value, str | int | os.PathLike):
            texts[name] = [str(value)]
        elif value is not None:
            texts[name] = list(value)
    return texts


def _warn_of_notes(stacklevel: int = 3) -> None:
    for note in _core.take_notes():
        warnings.warn(note, stacklevel=stacklevel)


def _described(tensors: list[tuple[str, str, list[int]]]) -> tuple[TensorInfo, ...]:
    return tuple(TensorInfo(name, dtype, tuple(shape)) for name, dtype, shape in tensors)


class Model:
    """A loaded model, called as the original was. `pumice.load` makes one.

    NumPy arrays give NumPy arrays, and PyTorch tensors give tensors. Results own their memory.
    """

    inputs: tuple[TensorInfo, ...]
    """The tensors among the arguments, flattened in order."""
    outputs: tuple[TensorInfo, ...]
    device: str
    """The name of the GPU, or "cpu"."""

    def __init__(self, path: Path, **options: Option) -> None:
        try:
            self._session = _core.Session(path, _option_texts(options))
        finally:
            _warn_of_notes(stacklevel=4)
        self._convention = CallingConvention(self._session.calling_convention())
        self._mutated = self._session.mutated_inputs()
        self.inputs = _described(self._session.inputs())
        self.outputs = _described(self._session.outputs())
        self.device = self._session.device()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = self._convention.flatten(args, kwargs)
        inputs = [
            _arrays.as_input(x, info.name) for x, info in zip(given, self.inputs, strict=True)
        ]
        for position in self._mutated:
            inputs[position] = _arrays.writable_copy(inputs[position])
        try:
            outputs = self._session.run(inputs)
        finally:
            _warn_of_notes()
        for position in self._mutated:
            _arrays.write_back(given[position], inputs[position])
        for_torch = any(map(_arrays.is_torch, given))
        pairs = zip(outputs, self.outputs, strict=True)
        return self._convention.nest(
            [_arrays.as_output(y, info.dtype, for_torch) for y, info in pairs]
        )

    def plan(self) -> Plan:
        """Where each op runs and why, read from the schedule that calls use."""
        return Plan(self._session.plan_json())

    def reset(self) -> None:
        """Puts buffers that calls have changed back to their saved values."""
        self._session.reset()


def load(path: Path, **options: Option) -> Model:
    """Opens a file written by `torch.export.save`, and compiles it.

    The file stays mapped, so it must not be overwritten while the model lives.

    Args:
        device: an index or part of a name. Default: the best hardware GPU, or else the CPU.
        compute_units: "all", "gpu_only" or "cpu_only".
        precision: "model" or "fp16".
        target: a built-in profile's name or a profile's JSON file, to keep the device within.
        tuning: a file from `pumice tune`. Default: the one in the cache folder.
        method: which model to load, from an archive that holds several.
        nn_module_blocklist, nn_module_allowlist: parts of module class names.
        module_path_blocklist, module_path_allowlist: globs such as "layer4.*.conv2".
        operator_blocklist, operator_allowlist: such as "aten.add.Tensor", or "aten.add".

    Raises:
        Error: the file or an option is bad, or an op cannot run.
        DeviceError: the device failed or is missing.
    """
    return Model(path, **options)


def plan(path: Path, **options: Option) -> Plan:
    """Plans a model without loading it, even one that cannot run.

    Takes the options of `load`. With a `target`, it needs no GPU.
    """
    try:
        return Plan(_core.plan_json(path, _option_texts(options)))
    finally:
        _warn_of_notes()


def devices() -> list[dict[str, Any]]:
    """The Vulkan devices, as `pumice devices --json` describes them."""
    found: list[dict[str, Any]] = json.loads(_core.devices_json())["devices"]
    return found
