"""Flattens arguments, and nests results, as the exported program does."""

import json
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from pumice._core import Error
from pumice._signature import Signature, is_same_constant

# None for a leaf, otherwise {"kind", "keys", "children"}.
Tree = dict[str, Any] | None
_FIELDS = ("collections.namedtuple", "dataclass")


class Record(dict[str, Any]):
    """Stands in for a class of results, such as transformers' ModelOutput.

    Its fields are found by key, by attribute or by position.
    """

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: str | int | slice) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]


class Fields(tuple[Any, ...]):
    """Stands in for a named tuple or a dataclass: a tuple whose items are also attributes."""


def _children_of(
    value: Any, tree: dict[str, Any], path: str, keeps_order: bool
) -> list[tuple[str, Any]]:
    keys, count = tree["keys"], len(tree["children"])
    if keys is None or (tree["kind"] in _FIELDS and type(value) in (tuple, list)):
        if not isinstance(value, Sequence) or len(value) != count:
            raise Error(f"{path} must be a tuple or list of {count}, as when it was exported")
        return [(f"{path}[{i}]", item) for i, item in enumerate(value)]
    if isinstance(value, Mapping) and set(value) == set(keys):
        if keeps_order and list(value) != keys:
            raise Error(
                f"the model depends on the order of keys, so {path} must have {keys} in that "
                f"order, as when it was exported; it got {list(value)}"
            )
        return [(f"{path}[{key!r}]", value[key]) for key in keys]
    if not isinstance(value, Mapping) and all(hasattr(value, str(key)) for key in keys):
        return [(f"{path}.{key}", getattr(value, key)) for key in keys]
    raise Error(f"{path} must have the keys {keys}, as when it was exported")


def _leaves(value: Any, tree: Tree, path: str, keeps_order: bool) -> list[tuple[str, Any]]:
    if tree is None:
        return [(path, value)]
    children = zip(_children_of(value, tree, path, keeps_order), tree["children"], strict=True)
    return [
        leaf for (name, item), child in children for leaf in _leaves(item, child, name, keeps_order)
    ]


def _nest(leaves: Iterator[Any], tree: Tree) -> Any:
    if tree is None:
        return next(leaves)
    items = [_nest(leaves, child) for child in tree["children"]]
    if tree["keys"] is None:
        return items if tree["kind"] == "builtins.list" else tuple(items)
    if tree["kind"] in _FIELDS:
        fields = Fields(items)
        vars(fields).update(zip(tree["keys"], items, strict=True))
        return fields
    is_plain = tree["kind"].startswith(("builtins.", "collections."))
    return (dict if is_plain else Record)(zip(tree["keys"], items, strict=True))


def _decoded(leaf: Any) -> Any:
    """A float that is not finite is saved as text, with a mark that tells it from a string."""
    is_real = isinstance(leaf, dict) and leaf.get("is_real")
    return {"value": float(leaf["value"])} if is_real else leaf


class CallingConvention:
    def __init__(self, document: str) -> None:
        described = json.loads(document)
        positional, keyword = described["arguments"]["children"]
        count = len(positional["children"])
        names = described["argument_names"] or [f"args_{i}" for i in range(count)]
        self._signature = Signature(names[:count], keyword["keys"], described.get("metadata"))
        self._trees: list[Tree] = positional["children"] + keyword["children"]
        # For each leaf, None if it is a tensor, or else the value that was frozen in.
        self._inputs: list[Any] = [_decoded(leaf) for leaf in described["inputs"]]
        self._outputs: list[Any] = [_decoded(leaf) for leaf in described["outputs"]]
        self._results: Tree = described["results"]
        self._is_flat = not any(self._trees) and not any(self._inputs)
        self._gives_only_tensors = not any(self._outputs)
        self.rebuild: Callable[[list[Any]], Any] | None = None
        """Nests the leaves of the results in their own classes, where those are at hand."""

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The tensors among the arguments, each of which may be given by position or by name."""
        values = self._signature.bind(args, kwargs)
        if self._is_flat:
            return values
        leaves = [
            leaf
            for argument in zip(values, self._trees, self._signature.names, strict=True)
            for leaf in _leaves(*argument, self._signature.keeps_key_order)
        ]
        tensors = []
        for (path, value), frozen in zip(leaves, self._inputs, strict=True):
            if frozen is None:
                tensors.append(value)
            elif not is_same_constant(value, frozen["value"]):
                raise Error(
                    f"{path} was fixed at {frozen['value']!r} when the model was exported; "
                    f"it got {reprlib.repr(value)}"
                )
        return tensors

    def nest(self, tensors: list[Any]) -> Any:
        if self._gives_only_tensors and self._results is None:
            return tensors[0]
        remaining = iter(tensors)

        def leaf(kind: Any) -> Any:
            if isinstance(kind, dict):
                return kind["value"]
            return next(remaining).item() if kind == "number" else next(remaining)

        leaves = remaining if self._gives_only_tensors else map(leaf, self._outputs)
        return self.rebuild(list(leaves)) if self.rebuild else _nest(leaves, self._results)
