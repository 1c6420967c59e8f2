"""Keeps the layers of a transformers cache on the device.

A graph reads a layer's past, and gives only the new keys and values, which go into spare rows. Time
is the first axis there, so that both are one run of memory. A layer is of a subclass while it lies
on the device. Whatever asks for its tensors brings it back to the host, and to its own class.
"""

import functools
import sys
from typing import Any, NamedTuple

import torch

import pumice
from pumice import _arrays, _core
from pumice._model import _Loaded

_FEWEST_ROWS = 64


class Home(NamedTuple):
    """Where a graph runs."""

    loaded: _Loaded
    device: str | None
    """The option that chose it."""

    def is_same(self, other: "Home") -> bool:
        return (self.device, self.loaded.device) == (other.device, other.loaded.device)


class Rows(NamedTuple):
    """Keys and values, by time, batch, head and feature. Those from `start` to `stop` count."""

    tensors: tuple[_core.Kept, _core.Kept]
    capacity: int
    start: int
    stop: int
    home: Home

    def used(self) -> list[_core.Kept]:
        return [tensor.rows(self.start, self.stop - self.start) for tensor in self.tensors]

    def spare(self, count: int) -> list[_core.Kept]:
        return [tensor.rows(self.stop, count) for tensor in self.tensors]


class LayerSpec(NamedTuple):
    kind: type
    window: int | None
    row: tuple[Any, ...] | None
    """The dtype, heads and features of the keys, and of the values. None while it is empty."""


class _OnDevice:
    _spec: LayerSpec
    _rows: Rows
    _batch: int

    def _to_host(self: Any) -> None:
        attributes = vars(self)
        for name, kept in zip(("keys", "values"), self._rows.used(), strict=True):
            tensor = _arrays.as_output(kept.download(), kept.dtype(), for_torch=True)
            attributes[name] = tensor.permute(1, 2, 0, 3).clone(
                memory_format=torch.contiguous_format
            )
        object.__setattr__(self, "__class__", self._spec.kind)
        del attributes["_spec"], attributes["_rows"], attributes["_batch"]

    def __getattr__(self, name: str) -> Any:
        if name in ("keys", "values"):
            self._to_host()
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("keys", "values", "is_initialized", "record_past", "sliding_window"):
            self._to_host()
        object.__setattr__(self, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._to_host()
        return self.__reduce_ex__(protocol)

    def get_seq_length(self: Any) -> int:
        rows: Rows = self._rows
        return int(self.cumulative_length) if self._spec.window else rows.stop - rows.start

    def crop(self: Any, *args: Any, **kwargs: Any) -> None:
        rows, (change,) = self._rows, (*args, *kwargs.values())
        if not self._spec.window and rows.start - rows.stop < change < 0:
            self._rows = rows._replace(stop=rows.stop + int(change))
        else:
            self._to_host()
            self.crop(*args, **kwargs)

    def reorder_cache(self: Any, beam_idx: Any) -> None:
        rows: Rows = self._rows
        is_plain = beam_idx.shape == (self._batch,) and beam_idx.dtype in (torch.int32, torch.int64)
        if is_plain and 0 <= min(order := beam_idx.tolist()) <= max(order) < self._batch:
            if order != list(range(self._batch)):
                gather = _gather(self._spec.row, rows.home.device)._loaded.session
                # Inputs are copied before any result is written, so it can be done in place.
                used = rows.used()
                gather.run_resident([beam_idx.cpu().long(), *used], False, [*used], len, None)
        else:
            self._to_host()
            self.reorder_cache(beam_idx)


@functools.lru_cache(maxsize=16)
def _gather(row: tuple[Any, ...], device: str | None) -> pumice.Model:
    def gather(order: Any, keys: Any, values: Any) -> Any:
        return keys.index_select(1, order), values.index_select(1, order)

    time, batch = torch.export.Dim("time"), torch.export.Dim("batch")
    sizes = {0: batch}, {0: time, 1: batch}, {0: time, 1: batch}
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        examples = torch.arange(4), *examples_of(row, 32, 4)
        return pumice.compile(gather, examples, dynamic_shapes=sizes, device=device)


@functools.cache
def _subclass(kind: type, methods: type) -> type:
    # An object's class can be changed to this one only if `kind` is its first base.
    own = {name: member for name, member in vars(methods).items() if callable(member)}
    return type(kind.__name__, (kind, methods), own | {"__module__": __name__})


def examples_of(row: tuple[Any, ...], length: int, batch: int) -> list[Any]:
    return [torch.empty(length, batch, *sizes, dtype=dtype, device="cpu") for dtype, *sizes in row]


def row_of(keys: Any, values: Any) -> tuple[Any, ...]:
    return tuple((x.dtype, int(x.shape[1]), int(x.shape[3])) for x in (keys, values))


def spec_of(value: Any) -> LayerSpec | None:
    """None unless it is a layer that only grows, as transformers' dynamic ones do."""
    if isinstance(value, _OnDevice):
        return value._spec
    library = sys.modules.get("transformers.cache_utils")
    kinds = (getattr(library, name, None) for name in ("DynamicLayer", "DynamicSlidingWindowLayer"))
    if library is None or type(value) not in kinds or getattr(value, "record_past", False):
        return None
    window = value.sliding_window if value.is_sliding else None
    if window is not None and (type(window) is not int or window < 2):
        return None
    if not value.is_initialized:
        return LayerSpec(type(value), window, None)
    tensors = value.keys, value.values
    if not all(
        x.dim() == 4 and x.is_cpu and x.numel() > 0 and not x.requires_grad for x in tensors
    ):
        return None
    if value.keys.shape[::2] != value.values.shape[::2]:
        return None
    return LayerSpec(type(value), window, row_of(*tensors))


def sizes_of(layer: Any) -> tuple[int, ...]:
    """Nothing if it is empty. Else its length and batch, and for a window all that it has seen."""
    if isinstance(layer, _OnDevice):
        sizes = layer._rows.stop - layer._rows.start, layer._batch
    elif layer.is_initialized:
        sizes = layer.keys.shape[2], layer.keys.shape[0]
    else:
        return ()
    return (*sizes, vars(layer)["cumulative_length"]) if type(layer).is_sliding else sizes


def to_host(value: Any) -> None:
    if isinstance(value, _OnDevice):
        value._to_host()


def new_layer(spec: LayerSpec) -> Any:
    return spec.kind(sliding_window=spec.window) if spec.window else spec.kind()


def _with_room(tensors: list[Any], length: int, spare: int, home: Home) -> Rows:
    capacity = max(1 << (length + spare - 1).bit_length(), _FEWEST_ROWS)
    keys, values = (home.loaded.session.with_room(tensor, capacity) for tensor in tensors)
    return Rows((keys, values), capacity, 0, length, home)


def empty_rows(row: tuple[Any, ...], batch: int, spare: int, home: Home) -> Rows:
    return _with_room(examples_of(row, 0, batch), 0, spare, home)


def rows_of(layer: Any, spec: LayerSpec, spare: int, home: Home) -> Rows:
    """Moves a layer that is not empty to `home`, with room for `spare` more."""
    if isinstance(layer, _OnDevice):
        rows = layer._rows
        if rows.stop + spare <= rows.capacity and home.is_same(rows.home):
            return rows
        length = rows.stop - rows.start
        # A window that slid to the end of its room would otherwise be moved for every token.
        rows = _with_room(rows.used(), length, max(spare, length // 2), home)
    else:
        tensors = [x.permute(2, 0, 1, 3) for x in (layer.keys, layer.values)]
        rows = _with_room(tensors, tensors[0].shape[0], spare, home)
    _lay(layer, spec, rows)
    return rows


def _lay(layer: Any, spec: LayerSpec, rows: Rows) -> None:
    attributes = vars(layer)
    if not isinstance(layer, _OnDevice):
        if not layer.is_initialized:
            layer.lazy_initialization(*examples_of(spec.row or (), 0, 0))
        layer.__class__ = _subclass(spec.kind, _OnDevice)
        del attributes["keys"], attributes["values"]
        attributes.update(_spec=spec, _batch=rows.tensors[0].shape()[1])
    attributes["_rows"] = rows


def append(layer: Any, spec: LayerSpec, rows: Rows, count: int, seen: int) -> None:
    """Takes in `count` spare rows, which a call has written. It has then `seen` so many in all."""
    start, stop = rows.start, rows.stop + count
    if spec.window:
        start = max(start, stop - spec.window + 1)
    _lay(layer, spec, Rows(rows.tensors, rows.capacity, start, stop, rows.home))
    if spec.window:
        vars(layer)["cumulative_length"] = seen


class Traced:
    """A layer in a trace. It notes what is appended, and never asks whether its window is full."""

    spec: LayerSpec
    appended: list[tuple[Any, Any]]
    _whole: tuple[Any, Any] | None  # its keys and values, with those that a window is yet to drop
    _versions: list[int]

    def __getattr__(self, name: str) -> Any:
        if name not in ("keys", "values"):
            raise AttributeError(name)
        if self._whole is None:
            return None
        tensor, window = self._whole[name == "values"], self.spec.window
        return tensor[:, :, 1 - window :] if window and self.appended else tensor

    def update(self: Any, keys: Any, values: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        whole = keys, values
        if self.is_initialized:
            whole = torch.cat([self.keys, keys], 2), torch.cat([self.values, values], 2)
        if self.is_untouched():
            self.hold(*whole)
        self.appended.append((keys, values))
        if self.spec.window:
            self.cumulative_length = self.cumulative_length + keys.shape[2]
        return whole

    def hold(self, keys: Any, values: Any) -> None:
        self._whole, self._versions = (keys, values), [keys._version, values._version]
        self.dtype, self.device, self.is_initialized = keys.dtype, keys.device, True

    def is_untouched(self) -> bool:
        """Whether only `update` has changed it."""
        is_unwritten = not self._whole or self._versions == [x._version for x in self._whole]
        return is_unwritten and not {"keys", "values"} & vars(self).keys()

    def get_seq_length(self: Any) -> Any:
        if self.spec.window:
            return self.cumulative_length
        return self.keys.shape[2] if self.is_initialized else 0

    def get_mask_sizes(self, queries: Any) -> tuple[Any, Any]:
        count = queries.shape[0] if isinstance(queries, torch.Tensor) else queries
        held = 0 if self.keys is None else self.keys.shape[2]
        return held + count, self.get_seq_length() - held


def traced_layer(spec: LayerSpec, inputs: list[Any]) -> Any:
    """`inputs` are its rows and, with a window, how many it has seen."""
    layer = new_layer(spec)
    layer.__class__ = _subclass(spec.kind, Traced)
    del layer.keys, layer.values
    layer.spec, layer.appended, layer._whole = spec, [], None
    if inputs:
        layer.hold(*(x.permute(1, 2, 0, 3) for x in inputs[:2]))
        if spec.window:
            layer.cumulative_length = inputs[2]
    return layer
