"""Loads graphs so that those with the same weights share one copy of them on the device.

The engine reads a weight in PyTorch's own memory. So before it is asked to do anything, each weight
that it may read is checked to be still there, and a pool that has lost one is closed.
"""

import os
import re
import threading
import weakref
from collections.abc import Mapping
from typing import Any

from pumice import _core
from pumice._core import Error
from pumice._model import _Loaded, _options_here, _warn_of_notes
from pumice._storages import bytes_of
from pumice.backend._weights import address_of, advance_epoch, checksums, is_marked

Tensors = Mapping[int, Any]
"""By their positions among a graph's inputs."""
_NAME = "the graph"
# A module that is not in this graph may be in another.
_IS_ABOUT_A_MODULE = re.compile(r"(_paths|module\w*list)\b.* matches no ").search


def place_of(tensor: Any) -> tuple[Any, ...]:
    """Equal for tensors that are tied, as long as they live."""
    layout = tensor.storage_offset(), tensor.stride()
    return tensor.dtype, tensor.shape, tensor.untyped_storage()._cdata, *layout


def lend(tensor: Any) -> _core.Weight:
    if tensor.is_neg() or tensor.is_conj():
        raise Error("it has a weight that is a negated or conjugated view")
    address = address_of(tensor) + tensor.storage_offset() * tensor.element_size()
    dtype = str(tensor.dtype).removeprefix("torch.")
    return _core.Weight(address, dtype, tuple(tensor.shape), tensor.stride())


class _Weight:
    """What the engine knows of one. It goes by `original`, whatever has replaced that."""

    def __init__(self, tensor: Any, checksum: int) -> None:
        self.original = lend(tensor)
        self.follow(tensor, checksum)

    def follow(self, tensor: Any, checksum: int) -> None:
        self.place, self._address = place_of(tensor), address_of(tensor)
        self._storage = weakref.ref(tensor.untyped_storage())
        self._checksum: int | None = checksum

    def lies_in(self, tensor: Any) -> bool:
        return self._storage() is tensor.untyped_storage() and self.place == place_of(tensor)

    def is_current(self, tensor: Any, checksum: int) -> bool:
        same = (self._address, self._checksum) == (address_of(tensor), checksum)
        return same and self.lies_in(tensor)

    def hold(self) -> Any:
        """What keeps its memory alive, or None if that has gone."""
        storage = self._storage()
        whole = None if storage is None else bytes_of(storage)
        if whole is None or address_of(whole) != self._address:
            return None
        if not is_marked(whole):
            self._checksum = None  # The engine may be about to read values that are not those.
        return whole


class _Pool:
    """One program of the engine, with a method for each graph."""

    def __init__(self, options: dict[str, list[str]]) -> None:
        self.options, self.process = options, os.getpid()
        self.lock = threading.RLock()
        self.weights: dict[tuple[Any, ...], _Weight] = {}
        self.graphs: weakref.WeakSet[SharedGraph] = weakref.WeakSet()
        self.is_open = True

    def shared_bytes(self, tensors: Tensors) -> int:
        known = ((self.weights.get(place_of(tensor)), tensor) for tensor in tensors.values())
        return sum(tensor.nbytes for weight, tensor in known if weight and weight.lies_in(tensor))

    def hold_all(self, but: Mapping[_Weight, Any]) -> list[Any] | None:
        held = [weight.hold() for weight in self.weights.values() if weight not in but]
        if any(whole is None for whole in held):
            self.close()
        return held if self.is_open else None

    def close(self) -> None:
        """Frees the device's memory. Its graphs are loaded again when they are needed."""
        self.is_open = False
        for graph in self.graphs:
            graph.loaded = None
        advance_epoch()

    def refresh(self, wanted: dict[_Weight, Any]) -> bool:
        """Gives each of its weights that tensor's values. False if it cannot."""
        pairs = zip(wanted.items(), checksums(list(wanted.values())), strict=True)
        stale = {w: (t, checksum) for (w, t), checksum in pairs if not w.is_current(t, checksum)}
        if not stale:
            return True
        places = {
            w: place_of(stale[w][0]) if w in stale else w.place for w in self.weights.values()
        }
        is_tied_anew = len(set(places.values())) < len(places)
        if is_tied_anew or any(places[weight][:2] != weight.place[:2] for weight in stale):
            return False
        if (held := self.hold_all(but=wanted)) is None:
            return False
        try:
            session = next(graph.loaded.session for graph in self.graphs if graph.loaded)
            session.replace_weights([(w.original, lend(t)) for w, (t, _) in stale.items()])
        finally:
            _warn_of_notes()
            del held
        for weight, (tensor, checksum) in stale.items():
            weight.follow(tensor, checksum)
        self.weights = {place: weight for weight, place in places.items()}
        advance_epoch()
        return True


_pools: weakref.WeakValueDictionary[int, _Pool] = weakref.WeakValueDictionary()


def _open_pools() -> list[_Pool]:
    """Of this process. Other threads may be adding some."""
    pools = filter(None, (reference() for reference in _pools.valuerefs()))
    return [pool for pool in pools if pool.is_open and pool.process == os.getpid()]


def close_outdated_pools() -> None:
    """Those that have lost a weight."""
    for pool in _open_pools():
        if pool.lock.acquire(blocking=False):
            try:
                pool.hold_all(but={})
            finally:
                pool.lock.release()


class SharedGraph:
    """A graph, loaded beside those that have the same weights. Hold `lock` to update and run it."""

    loaded: _Loaded | None = None
    """None once it has to be loaded again."""

    def __init__(self, description: str, tensors: Tensors, options: dict[str, list[str]]) -> None:
        def load(pool: _Pool) -> bool:
            with pool.lock:
                return self._load(pool, description, tensors)

        pools = [p for p in _open_pools() if p.options == options and p.shared_bytes(tensors)]
        if not (pools and load(max(pools, key=lambda pool: pool.shared_bytes(tensors)))):
            load(_Pool(options))

    def _load(self, pool: _Pool, description: str, tensors: Tensors) -> bool:
        beside = next((graph.loaded for graph in pool.graphs if graph.loaded), None)
        if pool.weights and not beside:
            return False
        known = {pool.weights[p]: t for t in tensors.values() if (p := place_of(t)) in pool.weights}
        if not pool.refresh(known) or (held := pool.hold_all(but=known)) is None:
            return False
        weights = dict(pool.weights)
        for tensor, checksum in zip(tensors.values(), checksums([*tensors.values()]), strict=True):
            if place_of(tensor) not in weights:
                weights[place_of(tensor)] = _Weight(tensor, checksum)
        self._weights = {position: weights[place_of(t)] for position, t in tensors.items()}
        lent = {str(position): weight.original for position, weight in self._weights.items()}
        pool.weights = weights  # The engine may keep the graph even if loading it fails.

        def make() -> _core.Session:
            if beside:
                return beside.session.add_graph(description, lent)
            return _core.Session.of_graph(_NAME, description, lent, _options_here(pool.options))

        self.loaded = _Loaded(make, _NAME, _IS_ABOUT_A_MODULE)
        self._pool, self.lock = pool, pool.lock
        del held
        pool.graphs.add(self)
        _pools[id(pool)] = pool
        return True

    def is_inherited(self) -> bool:
        """This process is a fork, in which neither the driver nor the lock can be used."""
        return self._pool.process != os.getpid()

    def changed(self, tensors: Tensors) -> list[int]:
        """The positions of those that it does not have as they are now."""
        pairs = zip(tensors.items(), checksums(list(tensors.values())), strict=True)
        return [i for (i, t), checksum in pairs if not self._weights[i].is_current(t, checksum)]

    def update(self, tensors: Tensors) -> _Loaded | None:
        """It runs with these weights from now on. None if it has to be loaded again for that."""
        wanted: dict[_Weight, Any] = {}
        for position, tensor in tensors.items():
            first = wanted.setdefault(self._weights[position], tensor)
            if first is not tensor and place_of(first) != place_of(tensor):
                self.loaded = None
        if self.loaded and not self._pool.refresh(wanted):
            self.loaded = None
        return self.loaded
