"""Gives ops the paths that their modules have in the user's model.

Dynamo names a module by the variable that holds it in the function that it traced. After a graph
break that may be any inner `forward`, and one graph serves every module of its class. So the paths
are found during a call, from the stack.
"""

import fnmatch
import re
import weakref
from types import CodeType, FrameType
from typing import Any

import torch

from pumice._core import Error
from pumice._places import search
from pumice._warn import callers
from pumice.backend._description import class_name_of, words_of
from pumice.backend._part import Part

_PATH_OPTIONS = (
    "fp32_paths", "module_path_allowlist", "module_path_blocklist", "weights_exempt_paths",
)  # fmt: skip
_CLASS_OPTIONS = ("nn_module_allowlist", "nn_module_blocklist")
_OWN_OPS = "."


def names_modules(options: dict[str, Any]) -> bool:
    return any(options.get(name) for name in _PATH_OPTIONS + _CLASS_OPTIONS)


def _is_frame_of(frame: FrameType, module_name: str, function: str) -> bool:
    return frame.f_code.co_name == function and frame.f_globals.get("__name__") == module_name


def _compiled_frames() -> list[FrameType]:
    """From the caller's outwards, as far as the one that `torch.compile` made."""
    frames = callers()
    for count, frame in enumerate(frames, 1):
        if _is_frame_of(frame, "torch._dynamo.eval_frame", "compile_wrapper"):
            return frames[:count]
    return []


def _compiled_by(frame: FrameType) -> Any:
    """The module that was compiled, or whose method was, or else the function."""
    inner = function = frame.f_locals["fn"]
    while inner is not None:
        if isinstance(owner := getattr(inner, "__self__", inner), torch.nn.Module):
            return owner
        inner = getattr(inner, "__wrapped__", None)
    return function


def compiled_modules() -> dict[Any, str]:
    """The path of each module of what is being called.

    A function's paths start at the outermost modules that it can reach.
    """
    if not (frames := _compiled_frames()):
        return {}
    roots = [compiled := _compiled_by(frames[-1])]
    if family := getattr(getattr(compiled, "forward", None), "family", None):
        roots += [] if family.root is None else [family.root]  # It is part of an accelerated one.
    if not isinstance(compiled, torch.nn.Module):
        variables = frames[-1].f_locals
        found = search({"function": compiled, **{k: variables[k] for k in ("args", "kwargs")}})
        roots = [value for _, value, _ in found if isinstance(value, torch.nn.Module)]
    trees = sorted((list(root.named_modules()) for root in roots), key=len)
    return {module: path for tree in trees for path, module in tree}


def unmatched_entries(options: dict[str, list[str]], modules: dict[Any, str]) -> list[str]:
    """A note for each entry that matches no module of the whole model."""

    def matches(glob: str, path: str) -> bool:
        globs, segments = glob.split("."), path.split(".") if path else []
        return len(globs) == len(segments) and all(map(fnmatch.fnmatchcase, segments, globs))

    return [
        f'"{entry}" in {option} matches no module'
        for option in _PATH_OPTIONS + _CLASS_OPTIONS
        for entry in options.get(option, [])
        if entry != _OWN_OPS
        and not any(
            matches(entry, path)
            if option in _PATH_OPTIONS
            else entry in class_name_of(type(module))
            for module, path in modules.items()
        )
    ]


def _step(value: Any, word: str) -> Any:
    if isinstance(value, torch.nn.Module) and word in value._modules:
        return value._modules[word]
    if isinstance(value, dict):
        return value[word if word in value else int(word)]
    return value[int(word)] if word.lstrip("-").isdigit() else getattr(value, word)


def _variable_of(source: str) -> tuple[str, str]:
    """Such as ("L", "self") for a local, or ("G", "model") for a global."""
    found = re.search(r"\b([LG])\['([^']*)'\]", source)
    return (found[1], found[2]) if found else ("", "")


def _module_at(source: str, variables: dict[tuple[str, str], Any]) -> Any:
    value = variables[_variable_of(source)]
    try:
        for word in words_of(source):
            value = _step(value, word)
    except (AttributeError, LookupError, TypeError, ValueError):
        value = None
    if not isinstance(value, torch.nn.Module):
        raise Error(
            f"the options that name modules cannot be applied, since {source} has no known path. "
            "Use pumice.compile, or call that module as an attribute of its parent"
        )
    return value


class PartByModule:
    """A part that is loaded apart for each place in the model at which it runs."""

    def __init__(self, part: Part, nodes: list[Any], code: CodeType) -> None:
        """`code` is that of the function that Dynamo traced."""
        self._part = part
        self._function = code.co_name, code.co_filename
        self._stacks = {
            node.name: [source for source, _ in node.meta.get("nn_module_stack", {}).values()]
            for node in nodes
        }
        self._sources = {source for stack in self._stacks.values() for source in stack}
        self._variables = sorted(set(map(_variable_of, self._sources)))
        self._by_callers: dict[tuple[Any, ...], Part] = {}
        self._by_names: dict[str, Part] = {}

    def run(self, *inputs: Any) -> Any:
        frames = _compiled_frames()
        traced = [f for f in frames if (f.f_code.co_name, f.f_code.co_filename) == self._function]
        if not traced:
            raise Error("the options that name modules apply only in a call through torch.compile")
        scopes = {"L": traced[0].f_locals, "G": traced[0].f_globals, "": {}}
        variables = {(scope, name): scopes[scope].get(name) for scope, name in self._variables}
        around = [
            frame.f_locals["self"]
            for frame in reversed(frames[frames.index(traced[0]) :])
            if _is_frame_of(frame, "torch.nn.modules.module", "_call_impl")
        ]
        held = list(variables.values())
        if not all(isinstance(value, torch.nn.Module) for value in held):
            held = [_module_at(source, variables) for source in self._sources]
        key = tuple(map(weakref.ref, [_compiled_by(frames[-1]), *around, *held]))
        if key not in self._by_callers:
            alive = {k: p for k, p in self._by_callers.items() if all(r() is not None for r in k)}
            self._by_callers = alive | {key: self._named(around, variables)}
        return self._by_callers[key].run(*inputs)

    def _named(self, around: list[Any], variables: dict[tuple[str, str], Any]) -> Part:
        paths = compiled_modules()
        modules = {source: _module_at(source, variables) for source in self._sources}
        stacks = {
            name: [
                (paths.get(module, ""), class_name_of(type(module)))
                for module in dict.fromkeys([*around, *map(modules.__getitem__, stack)])
            ]
            or [("", "function")]  # A file with no modules at all would ignore the options.
            for name, stack in self._stacks.items()
        }
        if repr(stacks) not in self._by_names:
            self._by_names[repr(stacks)] = self._part.within(stacks)
        return self._by_names[repr(stacks)]
