"""Keeps traces in the cache folder, for later processes."""

import contextlib
import functools
import pickle
import zlib
from pathlib import Path
from typing import Any

import torch

from pumice import _core, _files
from pumice._accelerate._state import describe_code, stamps_of
from pumice._accelerate._trace import Trace
from pumice._accelerate._trees import Spec
from pumice._code import digest_of
from pumice._core import Error

_KIND = "traces"
_MOST_BYTES = 256 << 20
_UNREADABLE = (OSError, zlib.error, pickle.PickleError, AttributeError, ImportError)


@functools.cache
def _release() -> list[Any]:
    files = sorted([Path(_core.__file__), *Path(__file__).parents[1].glob("[_b]*/*.py")])
    stamps = [(file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return [_core.__version__, str(torch.__version__), stamps]


def _classes_in(spec: Any) -> list[type]:
    if isinstance(spec, tuple):
        return [kind for item in spec for kind in _classes_in(item)]
    return list(spec.__mro__) if isinstance(spec, type) else []


def name_for(spec: Spec, *facts: object) -> str:
    """`facts` are all else that the traces of calls with `spec` depend on."""
    classes = list(dict.fromkeys(_classes_in(spec)))
    code = [describe_code(member) for kind in classes for member in vars(kind).values()]
    stamps = stamps_of(kind.__module__ for kind in classes)
    return digest_of(_release(), spec, [*filter(None, code)], stamps, facts)


def read(name: str) -> list[Trace]:
    traces = []
    for path in sorted(_core.cache_folder(_KIND).glob(f"{name}-*")):
        # One that is damaged, or names a class that has gone, is traced again.
        with contextlib.suppress(*_UNREADABLE), torch.inference_mode(False):
            traces.append(pickle.loads(zlib.decompress(path.read_bytes())))
    return traces


def write(name: str, trace: Trace) -> None:
    # Pickling fails for a class of results that was defined within a function.
    with contextlib.suppress(OSError, Error, pickle.PickleError, AttributeError):
        contents = zlib.compress(pickle.dumps(trace), 1)
        folder = _core.prepare_cache_folder(_KIND)
        with _files.writing(
            folder / f"{name}-{digest_of(trace.sizes, trace.state)}", is_cached=True
        ) as file:
            file.write(contents)
        total = 0
        entries = [(path.stat(), path) for path in folder.iterdir()]
        for facts, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            if (total := total + facts.st_size) > _MOST_BYTES:
                path.unlink()
