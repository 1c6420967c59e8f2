"""Finds the modules in what the user holds, and gives each a stand-in for its `forward`."""

import types
from typing import Any

import torch

from pumice._accelerate._forward import Family, Forward
from pumice._code import is_library
from pumice._core import Error
from pumice._warn import warn
from pumice.backend._modules import unmatched_entries
from pumice.backend._weights import take_in, unmark

# Far enough for an object that holds a list of pipelines.
_DEEPEST = 4


def _contents_of(value: Any) -> list[Any]:
    items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else ()
    is_record = isinstance(value, types.SimpleNamespace) or not is_library(type(value).__module__)
    return [*items, *(getattr(value, "__dict__", {}).values() if is_record else ())]


def _roots_in(holder: Any) -> list[Any]:
    """The modules that are within no other."""
    found: list[Any] = []
    level, seen = [holder], {id(holder)}
    for _ in range(_DEEPEST + 1):
        found += [value for value in level if isinstance(value, torch.nn.Module)]
        others = (value for value in level if not isinstance(value, torch.nn.Module))
        level = [
            *{id(x): x for each in others for x in _contents_of(each) if id(x) not in seen}.values()
        ]
        seen.update(map(id, level))
    if not found:
        raise Error(
            f"there is no torch.nn.Module in this {type(holder).__name__}; accepted are a module "
            "and an object that holds some, such as a pipeline"
        )
    found = [getattr(module, "_orig_mod", module) for module in found]  # from torch.compile
    inner = {id(other) for module in found for other in module.modules() if other is not module}
    return list({id(module): module for module in found if id(module) not in inner}.values())


def _with_weights(root: Any) -> set[Any]:
    """The root, and the modules in it that are worth a graph if a library calls them itself."""
    worthy = {root}

    def visit(module: Any) -> None:
        if module._parameters.keys() or any(child in worthy for child in module.children()):
            worthy.add(module)

    root.apply(visit)
    return worthy


def install(holder: Any, options: dict[str, list[str]]) -> None:
    roots = _roots_in(holder)
    if any(isinstance(module, torch.jit.ScriptModule) for module in roots):
        raise Error("a TorchScript module cannot be accelerated; give the module that it came from")
    remove(roots)
    paths = {module: path for root in roots for path, module in root.named_modules()}
    for note in unmatched_entries(options, paths):
        warn(note)
    take_in(weight for root in roots for weight in (*root.parameters(), *root.buffers()))
    for root in roots:
        family = Family(root, options)
        for module in _with_weights(root):
            has_forward = getattr(module.forward, "__func__", None) is not torch.nn.Module.forward
            is_free = not isinstance(module.forward, Forward)
            if has_forward and is_free and not isinstance(module, torch.jit.ScriptModule):
                vars(module)["forward"] = Forward(module, family, vars(module).get("forward"))


def remove(holder: Any) -> None:
    for root in _roots_in(holder):
        for module in root.modules():
            if isinstance(forward := vars(module).get("forward"), Forward):
                forward.family.release(within=root)
                unmark([*root.parameters(), *root.buffers()])
