"""Exports and loads in one step. PyTorch is imported only when that is asked for."""

from collections.abc import Callable, Mapping
from typing import IO, Any

from pumice import _core, _files, _saving
from pumice._assertions import keeping_assertions
from pumice._model import Model, Option, Path, _option_texts


def compile(
    module: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    save: Path | None = None,
    **options: Option,
) -> Model:
    """Exports a PyTorch model and loads it.

    An op that Pumice lacks is replaced by PyTorch's own decomposition of it. All others stay whole.
    The weights are copied, so later changes to `module` do not show. It is left as it was.

    Args:
        module: a module, usually in eval mode; a function of tensors; or an ExportedProgram.
        args, kwargs: example arguments, as tensors or NumPy arrays. One tensor needs no tuple.
        dynamic_shapes: the sizes that may vary, as for `torch.export.export`.
        save: where to keep the .pt2 file, for `pumice.load` and the `pumice` command.
        options: those of `pumice.load`.

    Raises:
        Error: the model cannot be exported or keeps state in Python, an option is bad, or an op
            cannot run.
        DeviceError: the device failed or is missing.
    """
    from pumice._export import export

    _core.check_options(_option_texts(options))
    program = export(module, args, dict(kwargs or {}), dynamic_shapes)
    with _files.writing(save) if save else _files.scratch() as file:
        source = _save_decomposed(program, file, save or f"{type(module).__name__}.pt2")
        model = Model(source, **options)
    model._loaded.convention.rebuild = program.call_spec.out_spec.unflatten
    return model


def _name_tuples(spec: Any) -> None:
    """Named tuples cannot be saved until they are given a name to be saved under."""
    from collections import namedtuple

    from torch.utils import _pytree

    kind = spec.context
    if spec.type is namedtuple and kind not in _pytree.SUPPORTED_SERIALIZED_TYPES:
        name = f"{kind.__module__}.{kind.__qualname__}"
        _pytree._register_namedtuple(kind, serialized_type_name=name)
    elif getattr(spec.type, "__module__", "") == "torch.return_types":
        name, known = f"torch.return_types.{spec.type.__name__}", _pytree.SUPPORTED_SERIALIZED_TYPES
        known[spec.type] = known[spec.type]._replace(serialized_type_name=name)
    for child in spec.children() if hasattr(spec, "children") else spec.children_specs:
        _name_tuples(child)


def _save_decomposed(program: Any, file: IO[bytes], name: Path) -> _core.Source:
    def save(version: Any) -> set[str]:
        file.seek(0)
        file.truncate()
        _saving.save(version, file)
        return {target for _, target, _ in _core.unsupported_ops(_files.source_of(file, name))}

    for spec in program.call_spec:
        _name_tuples(spec)
    if _has_subclass_weights(program) or _has_observers(program):
        # This splits those into plain tensors, and makes results of what these write.
        program = program.run_decompositions(keeping_assertions())
    decompose_what_is_lacking(program, save)
    return _files.source_of(file, name)


def decompose_what_is_lacking(program: Any, attempt: Callable[[Any], set[str]]) -> None:
    """`attempt` gives the operators of a version that cannot run. The last that it gets is best."""
    import torch

    lacking = at_first = attempt(program)
    if not lacking:
        return
    known = {**torch._decomp.decomposition_table, **torch.export.default_decompositions()}
    decomposed = as_written = program
    table = keeping_assertions()
    while more := {
        op: rule for op, rule in known.items() if str(op) in lacking - {*map(str, table)}
    }:
        table |= {op: rule for op, rule in more.items() if not str(op).startswith("aten.")} or more
        try:
            decomposed = decomposed.run_decompositions(table)
        except Exception:  # A decomposition need not cover every argument.
            break
        lacking = attempt(decomposed)
        if lacking <= at_first:
            as_written = decomposed
    if as_written is not decomposed:
        attempt(as_written)  # so that the error speaks of the user's ops


def _has_subclass_weights(program: Any) -> bool:
    from torch.utils._python_dispatch import is_traceable_wrapper_subclass

    return any(map(is_traceable_wrapper_subclass, program.state_dict.values()))


def _has_observers(program: Any) -> bool:
    return any("fused_moving_avg_obs" in str(node.target) for node in program.graph.nodes)
