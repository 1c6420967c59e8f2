"""Takes a call's arguments and results apart, and puts them together again.

A *spec* says all of a value but its tensors' elements and sizes, and its numbers. It is made of
tuples, so that it can be a key and be stored. Objects that occur twice are given by their number.
"""

import collections
import enum
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
import torch

from pumice._accelerate import _key_values
from pumice._core import Error
from pumice.backend._description import NUMBERS

Spec = tuple[Any, ...]
TENSOR, NUMBER, CONSTANT, SEEN, TUPLE, HOLDER, LAYER, OPAQUE = range(8)

_MOST_LEAVES = 4096
_IMMUTABLE = 1 << 8
_CONSTANTS = {
    type(None), bool, str, bytes, type(...), range,
    torch.device, torch.dtype, torch.layout, torch.memory_format,
}  # fmt: skip
_NAMED = (type, enum.Enum, np.generic)
_KNOWN = (*_NAMED, *NUMBERS, tuple, torch.Tensor)
_BASES = (collections.OrderedDict, dict, list, types.SimpleNamespace, object)


class Untraceable(Error):
    """The call needs something other than a graph. The message says why."""

    on_confirmed: Callable[[], Any] | None = None
    """To be called once the call has been made in another way, and so was not simply a bad one."""


class Opaque:
    """In a trace, it stands for an object that cannot be taken apart. It may only be passed on."""

    def __init__(self, kind: type, uses: list[str]) -> None:
        self.kind, self.uses = kind, uses

    def __getattribute__(self, name: str) -> Any:
        return _kind_of_opaque(self) if name == "__class__" else _refuse_use(self)


def _kind_of_opaque(value: Opaque) -> Any:
    return object.__getattribute__(value, "kind")


def _refuse_use(value: Opaque, *_: Any, **__: Any) -> NoReturn:
    reason = f"it uses an argument that is a {_kind_of_opaque(value).__name__}"
    object.__getattribute__(value, "uses").append(reason)  # in case the error is caught
    raise Untraceable(reason)


for _name in (
    "bool",
    "call",
    "contains",
    "eq",
    "getitem",
    "hash",
    "iter",
    "len",
    "repr",
    "setitem",
):
    setattr(Opaque, f"__{_name}__", _refuse_use)


def _is_opaque(value: Any) -> bool:
    """A list of such objects is one too, so that its length does not matter."""
    if type(value) is list:
        return bool(value) and all(type(item) is not list and _is_opaque(item) for item in value)
    if type(value) in (int, float, Opaque):
        return False
    return not (type(value) in _CONSTANTS or isinstance(value, _KNOWN) or _base_of(type(value)))


def _find_base(kind: Any) -> Any:
    """The built-in class that holds all of an instance but its `__dict__`, if there is one."""
    base: Any = next(base for base in _BASES if issubclass(kind, base))
    own = [each for each in kind.__mro__ if each not in base.__mro__]
    is_hidden = any(
        isinstance(member, types.MemberDescriptorType) or name in ("__call__", "__del__")
        for each in own
        for name, member in vars(each).items()
    )
    is_hidden |= any(each.__flags__ & _IMMUTABLE for each in own)  # as those written in C are
    return base if kind.__new__ is base.__new__ and kind is not object and not is_hidden else None


_base_of: Callable[[type], Any] = functools.lru_cache(maxsize=1024)(_find_base)


def contents_of(holder: Any) -> tuple[Spec, Spec, list[Any]]:
    """Its keys or indices, the names of its attributes, and the values of both."""
    base, attributes = _base_of(type(holder)), getattr(holder, "__dict__", {})
    if base is list:
        return (*range(list.__len__(holder)),), (*attributes,), [*holder, *attributes.values()]
    if issubclass(base, dict):
        return (*base.keys(holder),), (*attributes,), [*base.values(holder), *attributes.values()]
    return (), (*attributes,), [*attributes.values()]


def _fill(holder: Any, keys: Spec, names: Spec, values: list[Any]) -> None:
    base = _base_of(type(holder))
    if base is list:
        list.__setitem__(holder, slice(None), values[: len(keys)])
    elif issubclass(base, dict):
        base.clear(holder)
        for key, value in zip(keys, values, strict=False):
            base.__setitem__(holder, key, value)
    if (attributes := getattr(holder, "__dict__", None)) is not None:
        attributes.clear()
        attributes.update(zip(names, values[len(keys) :], strict=True))


class Flattener:
    def __init__(self, objects: list[Any] | None = None) -> None:
        """For results, `objects` are those of the arguments."""
        self._is_for_results = objects is not None
        self.objects = list(objects or ())
        """The tensors, holders and layers of caches, in the order in which they were met."""
        self.leaves: list[Any] = []
        """The tensors, numbers and layers that were not known."""
        self._numbers = {id(value): number for number, value in enumerate(self.objects)}

    def spec_of(self, value: Any) -> Spec:
        kind = type(value)
        if kind in _CONSTANTS:
            return CONSTANT, value
        if kind is int or kind is float or kind in NUMBERS:
            return self._leaf(value, (NUMBER, kind))
        if (number := self._numbers.get(id(value))) is not None:
            return SEEN, number
        if isinstance(value, tuple):
            return TUPLE, kind, (*map(self.spec_of, value),)
        if isinstance(value, _NAMED):
            return CONSTANT, value, kind, repr(value)
        self._numbers[id(value)] = len(self.objects)
        self.objects.append(value)
        if isinstance(value, torch.Tensor):
            return self._leaf(value, (TENSOR, value.dtype, value.dim(), kind_of(value)))
        if layer := _key_values.spec_of(value):
            return self._leaf(value, (LAYER, layer))
        if _is_opaque(value):
            if self._is_for_results:
                raise Untraceable(f"it gives a {kind.__name__}")
            return OPAQUE, kind
        return HOLDER, kind, self.contents_spec_of(value)

    def contents_spec_of(self, holder: Any) -> Spec:
        keys, names, values = contents_of(holder)
        if not all(type(key) in (str, int) for key in keys):
            raise Untraceable("it takes or gives a dict whose keys are not texts or integers")
        return keys, names, (*map(self.spec_of, values),)

    def _leaf(self, value: Any, spec: Spec) -> Spec:
        self.leaves.append(value)
        if len(self.leaves) > _MOST_LEAVES:
            raise Untraceable(f"it takes or gives more than {_MOST_LEAVES} tensors and numbers")
        return spec


def kind_of(tensor: Any) -> str | None:
    """What sets it apart from an ordinary tensor on the CPU, if anything does."""
    if type(tensor) is not torch.Tensor and type(tensor) is not torch.nn.Parameter:
        return type(tensor).__name__
    if not tensor.is_cpu:
        return f"tensor on {tensor.device}"
    if vars(tensor) and not all(name.startswith("_") for name in vars(tensor)):
        return "tensor with attributes"
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    return None if is_dense else "tensor that is not dense"


def leaf_specs(spec: Spec) -> Iterator[Spec]:
    if spec[0] in (TENSOR, NUMBER, LAYER):
        yield spec
    elif spec[0] in (TUPLE, HOLDER):
        for item in spec[2] if spec[0] == TUPLE else spec[2][2]:
            yield from leaf_specs(item)


class Builder:
    """Meets the objects in the order in which a Flattener did."""

    def __init__(self, leaves: Iterator[Any], objects: list[Any]) -> None:
        self._leaves, self.objects = leaves, objects
        self.uses_of_opaque: list[str] = []

    def build(self, spec: Spec) -> Any:
        kind = spec[0]
        if kind == CONSTANT:
            return spec[1]
        if kind == SEEN:
            return self.objects[spec[1]]
        if kind == NUMBER:
            return next(self._leaves)
        if kind == TUPLE:
            items = [*map(self.build, spec[2])]
            return tuple.__new__(spec[1], items) if hasattr(spec[1], "_make") else spec[1](items)
        if kind == OPAQUE:
            self.objects.append(Opaque(spec[1], self.uses_of_opaque))
            return self.objects[-1]
        value = spec[1].__new__(spec[1]) if kind == HOLDER else next(self._leaves)
        self.objects.append(value)
        if kind == HOLDER:
            self.refill(value, spec[2])
        return value

    def refill(self, holder: Any, contents: Spec) -> None:
        keys, names, values = contents
        _fill(holder, keys, names, [*map(self.build, values)])
