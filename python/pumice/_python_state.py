"""Watches what `forward` does to Python state while it is traced.

A trace records one call. It stands for all calls only if that one leaves nothing behind that a
later one would notice.
"""

import collections
import contextlib
import queue
import threading
import types
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.utils._pytree import tree_map_only

from pumice._code import names_in
from pumice._core import Error
from pumice._places import Found, search
from pumice._storages import model_of, storage_of
from pumice._unchanged import Snapshot, changed_keys

# Code that names one of these may give something else in each call, with no state in sight.
_CLOCKS_AND_ENTROPY = {
    "Random", "RandomState", "SystemRandom", "default_rng", "monotonic", "now", "perf_counter",
    "secrets", "time", "time_ns", "urandom", "uuid4",
}  # fmt: skip
_MOST_NAMES = 5


def refuse_state(names: list[str]) -> NoReturn:
    names = list(dict.fromkeys(names))
    listed = ", ".join(names[:_MOST_NAMES]) + (" and more" if len(names) > _MOST_NAMES else "")
    raise Error(
        f"forward changes {listed}, which a compiled model would freeze at its first call. "
        "Accepted are a buffer that keeps its shape, an argument, and a cache that alters no later "
        'result. torch.compile(module, backend="pumice") takes any Python code'
    )


class _Tripwire:
    """Stands in for an iterator or a queue, which could be neither compared nor put back.

    Other threads go through it to the real one.
    """

    def __init__(self, name: str, real: Any) -> None:
        self._name, self._real, self._thread = name, real, threading.get_ident()

    def _passed(self) -> Any:
        if threading.get_ident() == self._thread:
            refuse_state([self._name])
        return self._real

    def __iter__(self) -> "_Tripwire":
        return self

    def __next__(self) -> Any:
        return next(self._passed())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._passed()(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        is_probe = name.startswith("_")  # Export looks at every attribute of a module.
        return getattr(self._real if is_probe else self._passed(), name)


def _is_opaque(value: Any) -> bool:
    if isinstance(value, types.MethodType | types.BuiltinMethodType | types.MethodWrapperType):
        return _is_opaque(value.__self__)
    home = str(type(value).__module__).partition(".")[0]
    is_iterator = hasattr(type(value), "__next__") and home in ("builtins", "itertools", "torch")
    return is_iterator or isinstance(value, queue.Queue | queue.SimpleQueue)


def _with_tripwires(value: Any, name: str) -> Any:
    if type(value) is tuple:
        items = tuple(_with_tripwires(item, name) for item in value)
        return value if all(a is b for a, b in zip(items, value, strict=True)) else items
    return _Tripwire(name, value) if _is_opaque(value) else value


def guard_iterators(module: Any) -> None:
    """Makes the use of an iterator a refusal. For use within `unchanged`, which undoes it."""

    def wire(found: Found) -> None:
        for place in (place for _, _, places in found for place in places):
            contents = place.read()
            wired = {key: _with_tripwires(x, place.name_of(key)) for key, x in contents.items()}
            if any(wired[key] is not item for key, item in contents.items()):
                with contextlib.suppress(AttributeError):  # A tuple is replaced where it is held.
                    place.write(wired)

    Snapshot({"self": module}, wire)


@contextlib.contextmanager
def guard_seed() -> Iterator[None]:
    """A trace does not record that PyTorch's generator is seeded, so that is a refusal."""
    with contextlib.ExitStack() as undo:
        for owner in (torch, torch.random):
            for name in ("manual_seed", "seed"):
                undo.callback(setattr, owner, name, real := getattr(owner, name))
                setattr(owner, name, _Tripwire("PyTorch's seed", real))
        yield


def _nodes_in(data: Any) -> set[Any]:
    """Of the traced tensors within it."""
    tracer = get_proxy_mode().tracer
    tensors = (value for _, value, _ in search({"": data}) if isinstance(value, torch.Tensor))
    return {slot.proxy.node for x in tensors if (slot := get_proxy_slot(x, tracer, None))}


class TracedCall:
    """One call of `module`. It is made just before the call, within the trace."""

    def __init__(self, module: Any, arguments: dict[str, Any]) -> None:
        self._state = Snapshot({"self": module})
        self._arguments = [(value, Snapshot({name: value})) for name, value in arguments.items()]
        self._inputs = _nodes_in(arguments)
        self._buffers = [
            (owner, name, buffer)
            for owner in module.modules()
            for name, buffer in owner._buffers.items()
            if buffer is not None
        ]
        self._versions = {id(buffer): buffer._version for *_, buffer in self._buffers}
        weights = [*module.named_parameters(), *module.named_buffers()]
        self._storages = [(name, weight, storage_of(weight)) for name, weight in weights]
        self.changes: list[str] = []
        self.kept_results: list[str] = []
        """Those of the changes that hold something computed from the elements of an argument."""

    def finish(self, result: Any) -> Any:
        """Notes the changes, and gives what the call should return."""
        returned = Snapshot({"": result}).objects
        for value, snapshot in self._arguments:
            if id(value) not in returned and (names := snapshot.changes()):
                raise Error(
                    f"forward changes {names[0]} in its argument, which the caller of a compiled "
                    "model would not see. Change a copy of the container, or return it"
                )
        for name, weight, storage in self._storages:
            if storage_of(weight) != storage:  # A trace does not record this.
                refuse_state([f"self.{name}.data"])
        result = self._write_assigned_buffers(result)
        self.changes = self._state.changes()
        if self.changes:
            self.kept_results = self._find_kept_results()
        return result

    def _find_kept_results(self) -> list[str]:
        computed = set(self._inputs)
        for node in get_proxy_mode().tracer.graph.nodes:
            is_size = isinstance(node.meta.get("val"), torch.SymInt)
            if not is_size and computed & ({*node.all_input_nodes} - {model_of(node)}):
                computed.add(node)
        return [
            place.name_of(key)
            for place, before in self._state.places
            for key in changed_keys(before, place.read())
            if computed & _nodes_in(place.read().get(key))
        ]

    def undo(self) -> None:
        self._state.restore()

    def may_read_a_clock(self) -> bool:
        return any(
            isinstance(value, types.FunctionType)
            and not _CLOCKS_AND_ENTROPY.isdisjoint(names_in(value.__code__))
            for _, value in self._state.objects.values()
        )

    def _write_assigned_buffers(self, result: Any) -> Any:
        """Turns `self.buffer = value` into a write to the buffer."""
        holders = collections.Counter(storage_of(buffer) for *_, buffer in self._buffers)
        # What is assigned one of these goes on to see its writes, which a copy would not.
        written = {
            storage_of(buffer)
            for owner, name, buffer in self._buffers
            if owner._buffers.get(name) is buffer and buffer._version != self._versions[id(buffer)]
        }
        assigned = [
            (owner, name, old, new)
            for owner, name, old in self._buffers
            if (new := owner._buffers.get(name)) is not old
            and new is not None
            and (new.shape, new.dtype) == (old.shape, old.dtype)
            and holders[storage_of(old)] == 1
            and storage_of(new) not in written
        ]
        if not assigned:
            return result
        overwritten = {storage_of(old) for _, _, old, _ in assigned}

        def spared(tensor: Any) -> Any:
            return tensor.clone() if storage_of(tensor) in overwritten else tensor

        result = tree_map_only(torch.Tensor, spared, result)
        values = [spared(new) for *_, new in assigned]
        for (owner, name, old, _), value in zip(assigned, values, strict=True):
            setattr(owner, name, old.copy_(value))
        return result


@contextlib.contextmanager
def watching(module: Any, positional_names: list[str]) -> Iterator[list[TracedCall]]:
    """Gives the calls of `module`. Export hides changes once it returns, so hooks must look."""
    calls: list[TracedCall] = []
    depth = 0
    buffer_hooks = torch.nn.modules.module._global_buffer_registration_hooks
    users_hooks = set(buffer_hooks)

    def before(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        nonlocal depth
        depth += 1
        if depth == 1:
            # Export's own handling of assigned buffers misses submodules, and can mix them up.
            for key in set(buffer_hooks) - users_hooks:
                del buffer_hooks[key]
            names = [*positional_names, *(f"args[{i}]" for i in range(len(args)))]
            calls.append(TracedCall(module, dict(zip(names, args, strict=False)) | kwargs))

    def after(_: Any, __: Any, result: Any) -> Any:
        nonlocal depth
        depth -= 1
        if depth == 0:
            result = calls[-1].finish(result)
            calls[-1].undo()  # Export expects the buffers that it began with.
        return result

    with (
        module.register_forward_pre_hook(before, prepend=True, with_kwargs=True),
        module.register_forward_hook(after),
    ):
        yield calls
