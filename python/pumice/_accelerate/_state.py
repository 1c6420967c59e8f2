"""All that a module's trace depends on but its arguments: to watch, and to name it by."""

import contextlib
import importlib
import os
import re
import sys
import types
from collections.abc import Iterable
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards

from pumice import _core
from pumice._accelerate._trees import kind_of
from pumice._code import Run, Scope, digest_of, digest_of_code, is_library
from pumice._places import PLAIN, Contents, Encoded, Place, Search, is_generator
from pumice._unchanged import changed_keys
from pumice.backend import _weights
from pumice.backend._pool import place_of

# Of the tables that every module has, those that no call without gradients reads.
_IDLE_TABLES = {
    name
    for name in vars(torch.nn.Module())
    if any(word in name for word in ("backward", "state_dict", "persistent", "always", "kwargs"))
}
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_ADDRESS = re.compile(r"0x[0-9a-fA-F]{6,}")


def _variables_named_by(runs: Iterable[Run]) -> list[str]:
    """Those of the environment."""
    readers = (run for run in runs if not {"environ", "getenv"}.isdisjoint(run.names))
    return sorted({name for run in readers for name in run.names if name.isascii()})


def describe_code(value: Any) -> Any:
    """Of a function or the like. None for anything else."""
    if isinstance(value, property):
        return describe_code(value.fget)
    value = getattr(value, "__func__", value) if isinstance(value, _WRAPPERS) else value
    if isinstance(value, types.FunctionType):
        return value.__qualname__, digest_of_code(value.__code__)
    return None


_WRAPPERS = (types.MethodType, staticmethod, classmethod)


def stamps_of(module_names: Iterable[str]) -> list[Any]:
    """They change with the source files, which may hold code that is reached in unseen ways."""
    stamps: list[Any] = []
    for name in sorted(set(module_names) - {"__main__"}):
        package = sys.modules.get(name.partition(".")[0])
        stamps.append((name, str(vars(package).get("__version__")) if package else None))
        with contextlib.suppress(AttributeError, KeyError, OSError, TypeError):
            facts = os.stat(sys.modules[name].__file__)  # type: ignore[arg-type]
            stamps.append((facts.st_size, facts.st_mtime_ns))
    return stamps


class PythonState:
    """The attributes, containers, closures, globals and code that the functions of a call name."""

    def __init__(self, module: Any, runs: tuple[Run, ...]) -> None:
        for home in {run.home for run in runs} - sys.modules.keys():  # as the call itself did
            with contextlib.suppress(ImportError):
                importlib.import_module(home)
        hooks = torch.nn.modules.module
        roots = {"hooks": hooks._global_forward_hooks, "pre": hooks._global_forward_pre_hooks}
        # A forward that draws from a generator is not traced, so their states do not matter.
        search = Search({"self": module} | roots, Scope(runs), narrows_registries=True)
        found, self._names = search.found, search.names
        modules = (vars(value) for _, value, _ in found if isinstance(value, torch.nn.Module))
        idle = {id(table[name]) for table in modules for name in _IDLE_TABLES & table.keys()}
        found = [each for each in found if not (is_generator(each[1]) or id(each[1]) in idle)]
        self._numbers = {id(value): number for number, (_, value, _) in enumerate(found)}
        self._places = [(place, place.read()) for _, _, places in found for place in places]
        self.tensors = [value for _, value, _ in found if isinstance(value, torch.Tensor)]
        self._variables = _variables_named_by(runs)
        named = {name for run in runs for name in run.names}
        self._learners = self.tensors if named & {"grad", "requires_grad"} else []
        self._environment = self._read_environment()
        self.digest = digest_of(
            [self._describe(value) for _, value, _ in found],
            [self._describe_contents(place, contents) for place, contents in self._places],
            stamps_of(run.home for run in runs),
            self._environment,
        )
        containers = (each for place, _ in self._places for each in place.containers or ())
        self._containers = list({id(each): each for each in containers}.values())
        self._contents = _core.contents_of(self._containers)
        self._others = [entry for entry in self._places if entry[0].containers is None]

    def _describe(self, value: Any) -> Any:
        kind = type(value)
        if kind in PLAIN or kind is Encoded:
            return value
        if kind is Run:
            return value.code
        if kind is tuple:
            return [*map(self._refer_to, value)]
        if isinstance(value, type):
            return value.__module__, value.__qualname__
        if isinstance(value, types.ModuleType):
            return value.__name__
        if isinstance(value, types.MethodType):
            return describe_code(value), self._numbers.get(id(value.__self__))
        if code := describe_code(value):
            return code
        name = kind.__module__, kind.__qualname__
        if isinstance(value, torch.nn.Module):
            return name, describe_code(kind.forward)
        if isinstance(value, frozenset):
            return sorted(repr(self._refer_to(item)) for item in value)
        is_opened = isinstance(value, torch.Tensor | dict | list | set) or is_generator(value)
        if (
            is_library(kind.__module__)
            and not is_opened
            and not kind.__module__.startswith("pumice")
        ):
            return name, _ADDRESS.sub("", repr(value))
        return name

    def _refer_to(self, value: Any) -> Any:
        if type(value) in PLAIN or id(value) not in self._numbers:
            return self._describe(value)
        return [self._numbers[id(value)]]

    def _describe_contents(self, place: Place, contents: Contents) -> list[Any]:
        guarded = place.guarded()
        # A path or the like that no code names, such as where the weights came from, may differ.
        return [
            (self._refer_to(key), self._refer_to(item))
            for key, item in contents.items()
            if not (type(item) is str and key in guarded and key not in self._names)
        ]

    def _read_environment(self) -> list[Any]:
        gradients = [(x.requires_grad, x.is_leaf and x.grad is None) for x in self._learners]
        return [*map(os.environ.get, self._variables), *gradients]

    def holds(self) -> bool:
        if self._read_environment() != self._environment:
            return False
        if _core.still_hold(self._containers, self._contents):
            return not any(changed_keys(before, place.read()) for place, before in self._others)
        contents = _core.contents_of(self._containers)
        if any(changed_keys(before, place.read()) for place, before in self._places):
            return False
        self._contents = contents  # Only what nothing reads has changed, or to an equal value.
        return True


def obstacle_among_weights(module: Any) -> str | None:
    """What sets one of them apart from an ordinary tensor on the CPU, if anything does."""
    for weight in (*module.parameters(), *module.buffers()):
        if not _weights.is_plain(weight):
            return (
                "tensor that is not dense"
                if weight.is_cpu and type(weight) in _PLAIN
                else kind_of(weight)
            )
    return None


class HeldTensors:
    """A graph is given a module's parameters and buffers, and is traced for any other tensor."""

    def __init__(self, module: Any, reached: list[Any]) -> None:
        named = [
            *module.named_parameters(remove_duplicate=False),
            *module.named_buffers(remove_duplicate=False),
        ]
        self.weights = dict(named)
        own = {id(weight): weight for _, weight in named}
        self._others = [x for x in reached if id(x) not in own and _weights.is_plain(x)]
        self._all = [*filter(_weights.is_plain, own.values()), *self._others]
        _weights.take_in(own.values())
        self._checksums = _weights.checksums(self._all)
        self._filled = [x for x in self._all if x.untyped_storage().nbytes()]
        self._parts = [x for x in self._all if x.nbytes < x.untyped_storage().nbytes()]
        self._is_wholly_marked = all(map(_weights.is_marked, self._filled))
        self.storages = [x.untyped_storage() for x in self._all]
        self._places, self._layouts = self._read_places(), self._read_layouts()
        self._guard: Any = None
        self.epoch, self.identity = _weights.epoch, object()
        self.digest = self._describe()

    def _describe(self) -> str:
        ties: dict[Any, str] = {}
        storages: dict[Any, int] = {}
        return digest_of(
            [
                (n, w.dtype, w.shape, ties.setdefault(place_of(w), n))
                for n, w in self.weights.items()
            ],
            [storages.setdefault(storage, len(storages)) for storage in self.storages],
            [(x.dtype, x.shape, x.stride(), x.storage_offset()) for x in self._others],
            self._checksums[len(self._all) - len(self._others) :],
        )

    def _read_places(self) -> list[Any]:
        return [
            *map(_weights.address_of, self._all),
            *map(torch.Tensor.storage_offset, self._parts),
        ]

    def _read_layouts(self) -> list[Any]:
        return [(x.dtype, x.shape, x.stride()) for x in self._all]

    @property
    def may_hold(self) -> bool:
        return self._is_wholly_marked and self.epoch == _weights.epoch

    def hold(self) -> bool:
        """Whether all are sure to be as they were."""
        if not (self.may_hold and all(map(_weights.is_marked, self._filled))):
            return False
        if self._read_places() != self._places:
            return False
        # It is quick, but also fails for what does not matter, such as another mode.
        if self._guard and self._guard.check(*self._all):
            return True
        if self._read_layouts() != self._layouts:
            return False
        self._guard = TensorGuards(*self._all, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        return True


class ModuleState:
    """Both of those, for the calls that run the same functions."""

    def __init__(self, module: Any, runs: tuple[Run, ...]) -> None:
        self._module, self._python = module, PythonState(module, runs)
        self._runs = runs
        self.tensors = HeldTensors(module, self._python.tensors)
        self.digest = self._python.digest + self.tensors.digest

    def holds(self) -> bool:
        return self.tensors.hold() and self._python.holds()

    def catch_up(self) -> bool:
        """With whatever has become of the module. Says whether it has let go of any memory."""
        is_same = self._python.holds()
        if is_same and self.tensors.hold():
            return False
        if not is_same:
            self._python = PythonState(self._module, self._runs)
        before, self.tensors = self.tensors, HeldTensors(self._module, self._python.tensors)
        self.digest = self._python.digest + self.tensors.digest
        return not {*before.storages} <= {*self.tensors.storages}
