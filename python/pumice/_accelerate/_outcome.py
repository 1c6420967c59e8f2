"""Flattens what a traced call returns, and what it has done to its arguments."""

import operator
from typing import Any

import torch

from pumice._accelerate import _key_values
from pumice._accelerate._key_values import LayerSpec, Traced
from pumice._accelerate._trace import Growth
from pumice._accelerate._trees import Flattener, Untraceable, contents_of
from pumice.backend._description import NUMBERS


class Outcome:
    def __init__(self, result: Any, objects: list[Any], holders: dict[int, Any]) -> None:
        flat = Flattener(objects)
        self.result = flat.spec_of(result)
        self.changes = []
        for number, (keys, names, values) in holders.items():
            now = contents_of(objects[number])
            if now[:2] != (keys, names) or any(map(operator.is_not, now[2], values)):
                self.changes.append((number, flat.contents_spec_of(objects[number])))
        self.outputs: list[Any] = []
        self.growths: list[Growth] = []
        self.sizes: list[Any] = []
        self._rows: list[Any] = []
        self.leaves = [*map(self._add_leaf, flat.leaves)]
        for number, layer in enumerate(objects):
            if issubclass(type(layer), Traced):
                if not layer.is_untouched():
                    raise Untraceable("it rewrites its cache of keys and values")
                if layer.appended:
                    parts = zip(*layer.appended, strict=True)
                    self._grow(number, layer, layer.spec, [torch.cat(each, 2) for each in parts])
        self.outputs += self._rows

    def _add_leaf(self, leaf: Any) -> tuple[str, Any]:
        if isinstance(leaf, (torch.Tensor, *NUMBERS)):
            self.outputs.append(leaf)
            return "tensor" if isinstance(leaf, torch.Tensor) else "number", len(self.outputs) - 1
        if not (spec := _key_values.spec_of(leaf)):
            return "constant", leaf
        if not spec.row:
            return "layer", spec
        self._grow(None, leaf, spec, [leaf.keys, leaf.values])
        return "growth", len(self.growths) - 1

    def _grow(self, number: int | None, layer: Any, spec: LayerSpec, new: list[Any]) -> None:
        row = _key_values.row_of(*new)
        if row != (spec.row or row):
            raise Untraceable("it changes the type of its cache of keys and values")
        self.growths.append(Growth(number, spec._replace(row=row)))
        self.sizes += new[0].shape[2], new[0].shape[0], layer.get_seq_length()
        self._rows += (x.permute(2, 0, 1, 3) for x in new)
