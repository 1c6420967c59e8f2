"""What stands in for a module's `forward`, and chooses how each of its calls is made."""

import copy
import functools
import inspect
import os
import string
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from pumice._accelerate import _key_values
from pumice._accelerate._dynamo import DynamoRoute
from pumice._accelerate._graphs import Graphs, Unrunnable
from pumice._accelerate._inputs import Call
from pumice._accelerate._trace import Modules, Trace
from pumice._accelerate._tracing import trace
from pumice._accelerate._trees import Untraceable
from pumice._core import Error
from pumice._places import search
from pumice._warn import warn
from pumice.backend import _backend
from pumice.backend._description import class_name_of
from pumice.backend._report import GraphReport

_WITHOUT_DIGITS = str.maketrans("", "", string.digits)


class _Thread(threading.local):
    is_inside = False
    """Whether it runs the Python of an accelerated module, to which that of any within belongs."""


_thread = _Thread()
_families: weakref.WeakSet["Family"] = weakref.WeakSet()


def _renew_locks() -> None:
    """A fork may inherit them from a thread that is gone."""
    global _exporting
    _exporting = threading.RLock()
    for family in _families:
        family.lock = threading.RLock()


_exporting = threading.RLock()  # Export changes settings of the whole process.
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_renew_locks)


def _inside(function: Callable[..., Any], *args: Any) -> Any:
    was_inside, _thread.is_inside = _thread.is_inside, True
    try:
        return function(*args)
    finally:
        _thread.is_inside = was_inside


class Family:
    """The modules within one that was accelerated. Their calls take turns."""

    def __init__(self, root: Any, options: dict[str, list[str]]) -> None:
        self.root, self.options = root, options
        self.is_gpu_only = options.get("compute_units") == ["gpu_only"]
        self.members: weakref.WeakSet[Forward] = weakref.WeakSet()
        self.lock = threading.RLock()
        _families.add(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Family":
        family = memo[id(self)] = Family(None, self.options)
        family.root = memo.get(id(self.root))  # A copy of a part is a whole of its own.
        return family

    def modules_around(self, module: Any) -> Modules:
        """The path and class of each, from the outermost to `module` itself."""
        paths = {} if self.root is None else {m: path for path, m in self.root.named_modules()}
        if module not in paths:
            return [("", class_name_of(type(module)))]
        words = paths[module].split(".") if paths[module] else []
        prefixes = [".".join(words[:count]) for count in range(len(words) + 1)]
        return [(path, class_name_of(type(self.root.get_submodule(path)))) for path in prefixes]

    def release(self, within: Any) -> None:
        """Gives these modules their own `forward` back, as it does all if they are the whole."""
        modules = set(within.modules())
        with self.lock:
            for member in list(self.members):
                if self.root in modules or member.module in modules:
                    member.release()


class Forward:
    def __init__(self, module: Any, family: Family, earlier: Any) -> None:
        """`earlier` is what the module had in place of its class's `forward`, if anything."""
        self.module, self.family, self._earlier = module, family, earlier
        self._name = type(module).__name__
        self._is_released = False
        self._forget()
        family.members.add(self)

    def _forget(self) -> None:
        self.graphs = Graphs(self.module, self.family.options, self)
        self._dynamo: DynamoRoute | None = None
        self._left: dict[str, GraphReport] = {}

    @property
    def __wrapped__(self) -> Any:
        return self._earlier or type(self.module).forward.__get__(self.module)

    def __getattr__(self, name: str) -> Any:
        """Libraries look at a method's name, code and marks."""
        if name in ("_earlier", "module"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Forward":
        parts = copy.deepcopy((self.module, self.family, self._earlier), memo)
        return memo.setdefault(id(self), Forward(*parts))  # type: ignore[no-any-return]

    def __reduce__(self) -> Any:
        """A pickle holds the plain module."""
        return next, (iter([self.__wrapped__]),)

    def release(self) -> None:
        if vars(self.module).get("forward") is self:
            del vars(self.module)["forward"]
            vars(self.module).update({"forward": self._earlier} if self._earlier else {})
        self._is_released = True  # Something else may have wrapped it.
        self._forget()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # It cannot follow `__get__`.
            forward = self._earlier or functools.partial(type(self.module).forward, self.module)
            return forward(*args, **kwargs)
        is_watched = torch._C._len_torch_dispatch_stack() or torch._C._is_tracing()
        if _thread.is_inside or is_watched or self._is_released or _is_traced_by_fx(args):
            return self.__wrapped__(*args, **kwargs)
        with self.family.lock:
            try:
                self._require_inference(args, kwargs)
                return self.graphs.run(Call(args, kwargs))
            except (Untraceable, Unrunnable) as error:
                why = error.with_traceback(None)
        return _inside(self._fall_back, why, args, kwargs)

    def _require_inference(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (
            torch._C._are_functorch_transforms_active()
            or torch.autograd.forward_ad._current_level >= 0
        ):
            raise Unrunnable("the call is under a transform, such as vmap or a derivative")
        if torch.is_grad_enabled() and self._reaches_gradients(args, kwargs):
            raise Unrunnable("the call needs gradients. Call the model under torch.no_grad()")
        if torch.is_autocast_enabled("cpu"):
            raise Untraceable("the call is under torch.autocast")

    def _reaches_gradients(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        # Parameters first, so that a training step does not pay for searching its arguments.
        if any(parameter.requires_grad for parameter in self.module.parameters()):
            return True
        reached = search({"": (args, kwargs)})
        return any(isinstance(x, torch.Tensor) and x.requires_grad for _, x, _ in reached)

    def modules_around(self) -> Modules:
        return self.family.modules_around(self.module)

    def trace(self, call: Call, varying: frozenset[int]) -> Trace:
        print(
            f"pumice: compiling {self._name}, which later runs reuse", file=sys.stderr, flush=True
        )
        with _exporting:
            arguments = self.module, self.__wrapped__, call, varying, self.modules_around()
            traced: Trace = _inside(trace, *arguments)
        return traced

    def forget_weights(self) -> None:
        for member in self.family.members:
            member.graphs.forget_weights()

    def _fall_back(self, why: Untraceable | Unrunnable, args: Any, kwargs: Any) -> Any:
        for _, value, _ in search({"": (args, kwargs)}):
            _key_values.to_host(value)

        def leave(consequence: str = "") -> None:
            self._leave(f"{why}{consequence}")

        if isinstance(why, Unrunnable):
            if why.is_certain and self.family.is_gpu_only:
                leave()
            # For a bad input, it raises what is expected.
            result = self.__wrapped__(*args, **kwargs)
            leave()
            return result
        self._dynamo = self._dynamo or DynamoRoute(self.__wrapped__, self.family.options)
        result = self._dynamo(str(why), leave, args, kwargs)
        if why.on_confirmed:
            why.on_confirmed()
            warn(f"{self._name} goes through Dynamo, which is slower, since {why}")
        return result

    def _leave(self, reason: str) -> None:
        if self.family.is_gpu_only:
            raise Error(
                f"compute_units is gpu_only, but {self._name} would run in PyTorch: {reason}"
            )
        kind = reason.translate(_WITHOUT_DIGITS)  # A failure may quote each call's sizes.
        if kind not in self._left:
            path, op = self.modules_around()[-1]
            left = {"name": "forward", "op": f"{op}.forward", "module_path": path, "reason": reason}
            self._left[kind] = GraphReport(left=[left])
            warn(f"{self._name} runs in PyTorch: {reason}")
        _backend.add(self._left[kind])


def _is_traced_by_fx(args: tuple[Any, ...]) -> bool:
    return bool(args) and isinstance(args[0], torch.fx.Proxy)
