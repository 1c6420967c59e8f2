"""Matches a call's arguments to the exported ones, as `forward` would."""

import json
from typing import Any

import numpy as np

from pumice._core import Error

# torch.export records only the names in the example. `pumice.compile` adds what `forward` says,
# under this key of the program's custom metadata.
SIGNATURE_KEY = "pumice_signature"


def is_same_constant(value: Any, saved: Any) -> bool:
    """The type counts, since `x * 2` and `x * 2.0` can differ in dtype."""
    if isinstance(value, np.generic | np.ndarray) and value.shape == ():
        value = value.item()
    if isinstance(value, bool) != isinstance(saved, bool) or not isinstance(value, type(saved)):
        return False
    # As text, NaN equals itself and 0.0 differs from -0.0.
    return repr(float(value)) == repr(saved) if isinstance(saved, float) else bool(value == saved)


class Signature:
    def __init__(self, positional: list[str], keywords: list[str], metadata: str | None) -> None:
        """Takes the names of the example's arguments, and the program's custom metadata."""
        custom = json.loads(metadata or "{}")
        recorded = custom.get(SIGNATURE_KEY, {}) if isinstance(custom, dict) else {}
        declared: list[str] = recorded.get("positional", [])
        self._by_position = declared + positional[len(declared) :]
        self._count = len(positional)
        self._keywords = keywords
        self._defaults: dict[str, Any] = recorded.get("defaults", {})
        self._keyword_order: list[str] = recorded.get("keyword_order", [])
        self._knows_forward = bool(recorded)
        self.keeps_key_order = bool(recorded.get("keeps_key_order"))
        self.names = self._by_position[: self._count] + keywords
        # A call with these many arguments, all by position, needs no matching.
        is_in_order = self._by_position[: len(self.names)] == self.names
        self._plain_count = len(self.names) if is_in_order else -1

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """A value for each of `names`."""
        if len(args) == self._plain_count and not kwargs:
            return list(args)
        if len(args) == self._count and list(kwargs) == self._keywords:
            return [*args, *kwargs.values()]
        given = dict(zip(self._by_position, args, strict=False), **kwargs)
        if len(given) != len(args) + len(kwargs):
            raise self._mismatch(args, kwargs)
        if self._keyword_order:
            order = [name for name in kwargs if name in self._keyword_order]
            if order != self._keyword_order and len(order) == len(self._keyword_order):
                raise Error(
                    f"the model depends on the order of its keywords, which must be "
                    f"{self._keyword_order}, as when it was exported; it got {order}"
                )
        try:
            values = [given.pop(n) if n in given else self._defaults[n] for n in self.names]
        except KeyError:
            raise self._mismatch(args, kwargs) from None
        for name, value in given.items():
            if name not in self._defaults:
                raise self._mismatch(args, kwargs)
            if not is_same_constant(value, self._defaults[name]):
                raise Error(
                    f"{name} was fixed at its default, {self._defaults[name]!r}, when the model "
                    f"was exported; {self._mismatch(args, kwargs)}"
                )
        return values

    def _mismatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Error:
        message = (
            f"the model takes the arguments {self.names}, "
            f"but got {len(args)} by position and {list(kwargs)} by name"
        )
        unplaced = [name for name in self._keywords if name not in self._by_position]
        if len(args) > len(self._by_position) and unplaced:
            why = "" if self._knows_forward else ", as the file does not give forward's order"
            return Error(f"{message}. Pass {unplaced} as keywords{why}")
        if len(args) > self._count and self._keywords:
            return Error(f"{message}. By position, forward takes {self._by_position[: len(args)]}")
        return Error(message)
