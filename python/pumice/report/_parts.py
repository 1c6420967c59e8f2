"""Runs a part of the report in a process of its own, so that a crash or a hang costs only it."""

import os
import pkgutil
import tempfile
import traceback
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import pumice
from pumice.sweep._child import Child


class PartFailed(Exception):
    """It crashed, hung, or raised something other than Pumice's own errors."""


def _serve(pipe: Connection, part: str, folder: str, arguments: tuple[Any, ...]) -> None:
    warnings.simplefilter("ignore")  # PyTorch's own. Those of Pumice are recorded.
    # With no tuning and no stored shaders, reports from different people can be compared.
    os.environ["PUMICE_CACHE_DIR"] = os.path.join(folder, "cache")
    try:
        for fields in pkgutil.resolve_name(part)(Path(folder), *arguments):
            pipe.send(("fields", fields))
        pipe.send(("done", None))
    except pumice.Error as error:
        pipe.send(("refused", error))
    except Exception:
        pipe.send(("lost", traceback.format_exc(limit=-4).rstrip()))


def run_part(part: str, timeout: float, *arguments: Any) -> Iterator[dict[str, Any]]:
    """What the generator `part` yields, given a scratch folder and `arguments`.

    It is named as "module:function", so that this process need not import it. `timeout` is the
    number of seconds that each yield may take.
    """
    with tempfile.TemporaryDirectory(prefix="pumice-report-", ignore_cleanup_errors=True) as folder:
        child = Child(_serve, part, folder, arguments)
        try:
            while True:
                wait([child.pipe], timeout=1)  # On Windows, Ctrl-C does not end a wait.
                word, value = child.receive(timeout)
                if word == "fields":
                    yield value
                elif word == "refused":
                    raise value
                elif word == "lost":
                    raise PartFailed(value)
                elif word == "done":
                    return
        finally:
            child.end()
