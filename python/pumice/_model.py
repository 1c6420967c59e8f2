import copy
import json
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from pumice import _arrays, _core, _modes
from pumice._core import Error
from pumice._nesting import CallingConvention
from pumice._option_files import OptionFiles
from pumice._plan import Plan
from pumice._warn import warn

Path = str | os.PathLike[str]
ModelFile = Path | bytes | bytearray | memoryview
Option = str | int | os.PathLike[str] | Iterable[str] | None
_PICKLE_VERSION = 2


class TensorInfo(NamedTuple):
    """One of a model's inputs or outputs."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    """-1 where a size is dynamic."""


def _option_texts(options: dict[str, Option]) -> dict[str, list[str]]:
    texts = {}
    for name, value in options.items():
        if isinstance(value, str) and name.endswith(("list", "paths")):
            texts[name] = [entry.strip() for entry in value.split(",")]
        elif isinstance(value, str | int | os.PathLike):
            texts[name] = [str(value)]
        elif isinstance(value, Iterable):
            texts[name] = [str(entry) for entry in value]
        elif value is not None:
            texts[name] = [str(value)]
    return texts


def _warn_of_notes(unless: Callable[[str], Any] | None = None) -> None:
    for note in _core.take_notes():
        if not (unless and unless(note)):
            warn(note)


def _options_here(options: dict[str, list[str]]) -> dict[str, list[str]]:
    """No driver survives a fork. With no device named, the CPU is used and a note says why."""
    is_settled = options.get("compute_units") == ["gpu_only"] or options.get("device") == ["cpu"]
    if _core.was_forked() and not is_settled:
        return {name: value for name, value in options.items() if name != "device"}
    return options


def _described(tensors: list[tuple[str, str, list[int]]]) -> tuple[TensorInfo, ...]:
    return tuple(TensorInfo(name, dtype, tuple(shape)) for name, dtype, shape in tensors)


def _source_of(file: ModelFile | _core.Source) -> _core.Source:
    if isinstance(file, bytes | bytearray | memoryview):
        return _core.Source.of([("bytes", bytes(file))])
    return file if isinstance(file, _core.Source) else _core.Source.at(file)


class _Family:
    """What the instances of one load have in common."""

    heir: "_Loaded | None" = None
    """One of them, loaded again in a fork."""
    weight_changes = 0
    """How often `set_weights` was called, for whoever keeps what the weights gave."""


class _Loaded:
    """A session, and what calls need to know of it."""

    def __init__(
        self,
        make: Callable[[], _core.Session],
        name: str,
        is_moot: Callable[[str], Any] | None = None,
    ) -> None:
        try:
            self.session = make()
        finally:
            _warn_of_notes(unless=is_moot)
        try:
            self.convention = CallingConvention(self.session.calling_convention())
        except (KeyError, TypeError, ValueError) as error:
            raise Error(f"{name}: its description of the arguments is damaged") from error
        self._name = name
        self.family = _Family()
        self._methods: dict[str, _Loaded] = {}
        self.mutated = self.session.mutated_inputs()
        self.inputs = _described(self.session.inputs())
        self.outputs = _described(self.session.outputs())
        self.device = self.session.device()
        self.draws = self.session.draws()

    @classmethod
    def of(
        cls, source: _core.Source, options: dict[str, list[str]], weights: dict[str, Any]
    ) -> "_Loaded":
        return cls(lambda: _core.Session(source, options, weights), str(source.name()))

    def instance(self) -> "_Loaded":
        other = _Loaded(self.session.instance, self._name)
        other.convention, other.family = self.convention, self.family
        return other

    def method(self, name: str) -> "_Loaded":
        if name not in self._methods:
            self._methods[name] = _Loaded(lambda: self.session.method(name), self._name)
            self._methods[name].family = self.family
        return self._methods[name]

    def run(
        self,
        given: list[Any],
        for_torch: bool,
        keep: bool = False,
        nest: Callable[[list[Any]], Any] = list,
    ) -> Any:
        inputs = [
            _arrays.as_input(x, info.name) for x, info in zip(given, self.inputs, strict=True)
        ]
        for position in self.mutated:
            _arrays.check_written(given, inputs, [info.name for info in self.inputs], position)

        def finish(outputs: list[Any]) -> Any:
            """The call is committed only once this has returned."""
            _warn_of_notes()
            if keep:
                results = nest([_arrays.DeviceArray(y) for y in outputs])
            else:
                pairs = zip(outputs, self.outputs, strict=True)
                results = nest([_arrays.as_output(y, info.dtype, for_torch) for y, info in pairs])
            for position in self.mutated:
                _arrays.note_written(given[position])
            return results

        try:
            if keep or _core.Kept in map(type, inputs):
                return self.session.run_resident(inputs, keep, [], finish, None)
            return self.session.run(inputs, finish, None)
        except BaseException:
            _warn_of_notes()
            raise

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], keep: bool) -> Any:
        given = self.convention.flatten(args, kwargs)
        for_torch, sources = _modes.examine(given)
        if not sources:
            return self.run(given, for_torch, keep, self.convention.nest)
        for position in self.mutated:
            _modes.check_writable(given[position], self.inputs[position].name)

        def nest(results: list[Any]) -> Any:
            _modes.block_gradients(results + [given[i] for i in self.mutated], sources)
            return self.convention.nest(results)

        return self.run(given, for_torch, keep, nest)


def _load_again(
    held: _Loaded | dict[str, Any], options: dict[str, list[str]], with_state: bool
) -> _Loaded:
    """From a pickle's contents, or from a session that a fork has left unusable."""
    if isinstance(held, dict):
        source = _core.Source.of([(held["name"], held["file"]), *held["weights_files"].items()])
        methods, states, version = held["methods"], held["states"], held["format_version"]
        weights = held["weights"]
    else:
        (source, methods, states, weights), version = held.session.save(with_state), _PICKLE_VERSION
    # Instances that a fork has left unusable go on sharing their weights.
    family = held.family if isinstance(held, _Loaded) else _Family()
    if family.heir and not family.heir.session.is_stranded():
        loaded = family.heir.instance()
    else:
        loaded = _Loaded.of(source, _options_here(options), weights[0] if weights else {})
        for name, given in zip(methods[1:], weights[1:], strict=False):
            loaded.method(name).session.set_weights(given)
    if with_state:
        loaded.session.restore(states, version, methods)
    if isinstance(held, _Loaded):
        loaded.convention, family.heir = held.convention, loaded
    return loaded


def _renew_lock() -> None:
    global _loading
    _loading = threading.RLock()


# A signal's handler may come for it again, and a fork may inherit it from a thread that is gone.
_loading = threading.RLock()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_renew_lock)


class Model:
    """A loaded model, called as the original was. `pumice.load` and `pumice.compile` make one.

    NumPy arrays give NumPy arrays, and PyTorch tensors give tensors. Results own their memory.
    Calls may come from any thread, and take turns. A pickle holds the files, the options, any
    weights that were given and the state, and is loaded on first use.
    """

    def __init__(
        self,
        path: ModelFile | _core.Source,
        *,
        with_weights: Any = None,
        **options: Option,
    ) -> None:
        self._options = _option_texts(options)
        source = _source_of(path)
        self._name = source.name().name
        weights = _arrays.as_named_inputs({} if with_weights is None else with_weights)
        # Or else a pickle's contents. A worker that failed while unpickling would hang its pool.
        self._held: _Loaded | dict[str, Any] = _Loaded.of(source, self._options, weights)
        self._files = OptionFiles.named_by(self._options)

    @property
    def _loaded(self) -> _Loaded:
        if self._needs_loading():
            self._load(with_state=True)
        assert isinstance(self._held, _Loaded)
        return self._held

    def _needs_loading(self) -> bool:
        return isinstance(self._held, dict) or self._held.session.is_stranded()

    def _load(self, with_state: bool) -> None:
        with _loading:
            if self._needs_loading():
                loaded = _load_again(self._held, self._files.restored(self._options), with_state)
                if self._needs_loading():
                    self._held = loaded

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """The tensors and dynamic integers among the arguments, flattened in order."""
        return self._loaded.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        """The tensors and dynamic numbers among the results, flattened in order."""
        return self._loaded.outputs

    @property
    def device(self) -> str:
        """The name of the GPU, or "cpu"."""
        return self._loaded.device

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the model. A call that raises Error or is interrupted leaves its state as it was."""
        return self._loaded.call(args, kwargs, False)

    def on_device(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the model, and leaves its results on the GPU as DeviceArrays for a later call."""
        return self._loaded.call(args, kwargs, True)

    def to_device(self, array: Any) -> _arrays.DeviceArray:
        """A copy on the model's device, which calls read and write there."""
        kept = self._loaded.session.to_device(_arrays.as_input(array, "of to_device"))
        moved = _arrays.DeviceArray(kept)
        if sources := _modes.examine([array])[1]:
            _modes.block_gradients([moved], sources)
        return moved

    @property
    def weights(self) -> tuple[TensorInfo, ...]:
        """The parameters, and the buffers that no call changes, by their names in the module."""
        return _described(self._loaded.session.weights())

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        """Copies arrays in place of any of those, with no new compile.

        All instances, and the methods that share them, have them from their next calls on.
        """
        try:
            self._loaded.session.set_weights(_arrays.as_named_inputs(weights))
        finally:
            self._loaded.family.weight_changes += 1
            _warn_of_notes()

    def state(self) -> dict[str, Any]:
        """Copies of this method's buffers that calls change, as NumPy arrays."""
        named = self._loaded.session.state()
        return {name: _arrays.as_output(*value, False) for name, value in named.items()}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Replaces any of those."""
        self._loaded.session.set_state(_arrays.as_named_inputs(state))

    @property
    def methods(self) -> tuple[str, ...]:
        """The names of all the methods in its file."""
        return tuple(self._loaded.session.methods())

    def instance(self) -> "Model":
        """A model with the same weights and pipelines, and state of its own.

        That starts from the saved values. Different instances run at the same time.
        """
        other = Model.__new__(Model)
        other.__dict__.update(self.__dict__, _held=self._loaded.instance())
        return other

    def method(self, name: str) -> "Model":
        """Another method of the file, which shares the weights and this instance's state."""
        self._loaded.method(name)
        return _Method(self, name)

    def plan(self) -> Plan:
        """Where each op runs and why, read from the schedule that calls use."""
        return Plan(self._loaded.session.plan_json())

    def reset(self) -> None:
        """Puts buffers that calls have changed back to their saved values, for all methods."""
        if self._needs_loading():
            self._load(with_state=False)
        self._loaded.session.reset()

    def __repr__(self) -> str:
        return f"<pumice.Model {self._name}>"

    def __getstate__(self) -> dict[str, Any]:
        if isinstance(self._held, dict):
            return self._held
        source, methods, states, weights = self._held.session.save(True)
        (_, model), *others = source.contents()
        return {
            "format_version": _PICKLE_VERSION,
            "name": self._name,
            "options": self._files.without_folders(self._options),
            "option_files": self._files.contents,
            "file": model,
            "weights_files": {path.name: contents for path, contents in others},
            "methods": methods,
            "states": states,
            "weights": weights,
        }

    def __setstate__(self, saved: dict[str, Any]) -> None:
        if saved["format_version"] > _PICKLE_VERSION:
            raise Error("this model was pickled by a later release of Pumice")
        self._name, self._options = os.path.basename(saved["name"]), saved["options"]
        # Format 1 holds one method, and no file but the model's.
        lacking: dict[str, Any] = {
            "weights_files": {},
            "option_files": {},
            "methods": [],
            "weights": [],
        }
        self._held = {**lacking, **saved, "name": self._name}
        self._files = OptionFiles(self._held["option_files"])


class _Method(Model):
    """A method of `owner`, which has the instance. Pickles hold this class's name."""

    def __init__(self, owner: Model, name: str) -> None:
        self._owner, self._method = owner, name

    @property
    def _loaded(self) -> _Loaded:
        return self._owner._loaded.method(self._method)

    def instance(self) -> Model:
        return self._owner.instance().method(self._method)

    def method(self, name: str) -> Model:
        return self._owner.method(name)

    def reset(self) -> None:
        self._owner.reset()

    def __repr__(self) -> str:
        return f"<pumice.Model {self._owner._name}, method {self._method}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _Method, (self._owner, self._method)

    def __copy__(self) -> Model:
        return _Method(copy.copy(self._owner), self._method)


def load(path: ModelFile, *, with_weights: Any = None, **options: Option) -> Model:
    """Opens a file written by `torch.export.save`, or an ExecuTorch .pte, and compiles it.

    The model is what its files held when it was loaded. They may be removed, or replaced by a
    rename. After an overwrite, whatever has to read them again, such as a pickle, raises Error.

    Args:
        path: the file, or its bytes.
        with_weights: arrays by name, as in a `state_dict`. Copies stand in for the file's own.
        device: an index, part of a name, or "cpu". Default: the best hardware GPU, or else the CPU.
        compute_units: "all", "gpu_only" or "cpu_only".
        precision: "model", "fp16" or "bf16".
        fp32_paths: globs on the paths of modules whose products keep float32 under those two.
        weights: "model", "int8" or "int4".
        weight_group_size: how many neighbouring low-bit weights share a scale. Default: 32.
        weights_exempt_paths: globs on the paths of modules whose weights stay as they were saved.
        buckets: "lazy", or "ahead" to compile the kernels of all dynamic sizes now.
        concurrency: how many instances will run at once, which kernels leave room for.
        seed: of random ops. With none, each load draws other numbers.
        target: a built-in profile's name or a profile's JSON file, to keep the device within.
        tuning: a file from `pumice tune`. Default: the one in the cache folder.
        method: which method to load first, from a file that holds several.
        nn_module_blocklist, nn_module_allowlist: parts of module class names.
        module_path_blocklist, module_path_allowlist: globs such as "layer4.*.conv2".
        operator_blocklist, operator_allowlist: such as "aten.add.Tensor", or "aten.add".

    Raises:
        Error: the file or an option is bad, or an op cannot run.
        DeviceError: the device failed or is missing.
    """
    return Model(path, with_weights=with_weights, **options)


def plan(path: ModelFile, **options: Option) -> Plan:
    """Plans a model without loading it, even one that cannot run.

    Takes the options of `load`. With a `target`, it needs no GPU.
    """
    try:
        return Plan(_core.plan_json(_source_of(path), _option_texts(options)))
    finally:
        _warn_of_notes()


def pack(path: ModelFile, output: str | os.PathLike[str], **options: Option) -> None:
    """Saves a model with its weights as `weights` rounds them, as one file that `load` takes.

    It needs no GPU, and the file serves any.
    """
    try:
        _core.pack(_source_of(path), _option_texts(options), output, False)
    finally:
        _warn_of_notes()


def devices() -> list[dict[str, Any]]:
    """The Vulkan devices, as `pumice devices --json` describes them."""
    found: list[dict[str, Any]] = json.loads(_core.devices_json())["devices"]
    return found
