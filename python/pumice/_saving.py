"""Saves an ExportedProgram, with nothing of the machine or the source code that made it."""

import contextlib
import io
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import IO, Any

from pumice._core import Error


def _places(trace: str) -> str:
    """The names and lines of a trace's frames, which is all that plans and errors show."""
    frames = re.findall(r'^\s*File "(.*)", line (\d+)', trace, re.MULTILINE)
    paths = [(path.replace("\\", "/"), line) for path, line in frames]
    own = paths[:1] + [(path, line) for path, line in paths[1:] if "/torch/" not in path]
    return "\n".join(f'File "{path.rpartition("/")[2]}", line {line}' for path, line in own)


@contextlib.contextmanager
def _without_private_parts(program: Any) -> Iterator[None]:
    import torch

    with contextlib.ExitStack() as undo:
        undo.callback(setattr, program, "example_inputs", program.example_inputs)
        program.example_inputs = None
        for module in program.graph_module.modules():
            for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
                if trace := node.meta.get("stack_trace"):
                    undo.callback(node.meta.update, stack_trace=trace)
                    node.meta["stack_trace"] = _places(trace)
        yield


@contextlib.contextmanager
def _with_signs_resolved(program: Any) -> Iterator[None]:
    """A file does not record that a weight is a lazy conjugate or negation of its memory."""
    import torch

    with contextlib.ExitStack() as undo:
        for weights in (program.state_dict, program.constants):
            for name, x in [*weights.items()]:
                if isinstance(x, torch.Tensor) and (x.is_conj() or x.is_neg()):
                    undo.callback(weights.update, {name: x})
                    plain = x.detach().resolve_conj().resolve_neg()
                    is_parameter = isinstance(x, torch.nn.Parameter)
                    weights[name] = torch.nn.Parameter(plain) if is_parameter else plain
        yield


class _Patient(io.RawIOBase):
    """Keeps a failure for later, since PyTorch's writer turns one into an abort of the process."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.failure: BaseException | None = None

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        return 0  # PyTorch rewinds a file that it has finished, for a reader that may follow.

    def write(self, data: Any, /) -> int:
        try:
            if self.failure is None:
                self._file.write(data)
        except BaseException as failure:
            self.failure = failure
        return memoryview(data).nbytes


def save(program: Any, file: IO[bytes]) -> None:
    """Writes to `file` from where it stands. `program` is left as it was."""
    save_methods({"model": program}, file)


def save_methods(programs: Mapping[str, Any], file: IO[bytes]) -> None:
    from torch.export.pt2_archive._package import package_pt2

    from pumice._storages import refuse_sharing_that_a_file_loses

    patient = _Patient(file)
    try:
        with contextlib.ExitStack() as stack, warnings.catch_warnings():
            for program in programs.values():
                refuse_sharing_that_a_file_loses(program)
                stack.enter_context(_without_private_parts(program))
                stack.enter_context(_with_signs_resolved(program))
            warnings.simplefilter("ignore")
            package_pt2(patient, exported_programs=dict(programs))
    except (NotImplementedError, RuntimeError) as error:
        raise Error(f"torch.export cannot save this model: {error}") from error
    if patient.failure:
        raise patient.failure
