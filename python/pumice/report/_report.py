"""Fills in the report part by part. docs/json.md describes the document."""

import argparse
import contextlib
import json
import time
from collections import Counter
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from pumice import DeviceError, Error, _core
from pumice._command import note
from pumice._files import writing
from pumice.report._machine import describe_system, versions
from pumice.report._parts import PartFailed, run_part
from pumice.report._privacy import anonymous
from pumice.sweep._sweep import Sweep

Document = dict[str, Any]
_SAVING_SECONDS = 10


class _NotWritten(Exception):
    """Carries the Error of a failed save past the handlers of a part's own errors."""


class Report:
    def __init__(self, flags: argparse.Namespace) -> None:
        self.flags = flags
        self.status = 0
        self._was_saved = False
        self.document: Document = {
            "format_version": 1,
            "date": datetime.now(timezone.utc).strftime("%Y-%m-%d"),
            "passed": False,
            "unfinished": None,
            "small": flags.small,
            "versions": versions(),
            "system": describe_system(),
            "devices": [],
            "device": None,
            "errors": [],
            "models": [],
            "sweep": None,
        }
        self.document["system"]["os"] = anonymous(self.document["system"]["os"])

    def make(self, path: Path) -> None:
        """The file is rewritten as the work goes on, since a driver can freeze the machine."""
        self._path = path
        try:
            self._fill()
        except _NotWritten as failure:
            raise Error(str(failure)) from failure
        except BaseException:
            self._write()
            raise
        self.document |= {"unfinished": None, "passed": self.status == 0}
        self._write()

    def _fill(self) -> None:
        flags = self.flags
        with self._part("devices", error_status=2, lost_status=3):
            for fields in run_part("pumice.report._machine:profiles", flags.timeout):
                self.document |= fields
                self._save()
            if not self.document["devices"]:
                raise DeviceError("there is no Vulkan device. Install your GPU's driver")
            for fields in run_part(
                "pumice.report._measure:chosen_device", flags.timeout, flags.device
            ):
                self.document |= fields
        if self.status:
            return
        for name in flags.models:
            with self._part(name):
                self._benchmark(name)
        with self._part("sweep"):
            self._sweep()

    @contextlib.contextmanager
    def _part(self, name: str, error_status: int = 1, lost_status: int = 1) -> Iterator[None]:
        """Records a failure, after which the next part still runs."""
        self.document["unfinished"] = name
        self._save()
        note(f"starting {name}")
        try:
            yield
        except (Error, PartFailed, OSError) as error:
            note(f"error: {name}: {error}")
            self.document["errors"].append({"part": name, "failure": anonymous(str(error))})
            status = lost_status if isinstance(error, PartFailed) else error_status
            self._fail(3 if isinstance(error, DeviceError) else status)

    def _fail(self, status: int) -> None:
        self.status = max(self.status, status)

    def _benchmark(self, name: str) -> None:
        timings: list[Document] = []
        self.document["models"].append({"name": name, "timings": timings})
        flags = self.flags
        try:
            for timing in run_part(
                "pumice.report._measure:benchmark", flags.timeout, flags.device, name
            ):
                if "failure" in timing:
                    timing["failure"] = anonymous(timing["failure"])
                    self._fail(int(timing["engine"] == "pumice"))
                if timing.keys() & {"failure", "median_ms"}:
                    timings[-1] = timing
                else:
                    timings.append(timing | {"failure": "it did not finish"})
                self._save()
        except PartFailed as error:
            if not timings or timings[-1]["engine"] == "pumice":
                raise
            timings[-1]["failure"] = anonymous(str(error))  # PyTorch's failures are not judged.

    def _sweep(self) -> None:
        sweep = Sweep(self.flags)
        saved_at = time.monotonic()
        try:
            for outcome in sweep.run():
                self._fail(int(bool(outcome.failure)))
                if outcome.failure or time.monotonic() > saved_at + _SAVING_SECONDS:
                    self.document["sweep"], saved_at = _describe_sweep(sweep), time.monotonic()
                    self._save()
        finally:
            self.document["sweep"] = _describe_sweep(sweep)
        if not sweep.outcomes:
            raise Error("no block was started, so nothing was judged. Give more --seconds")

    def _save(self) -> None:
        try:
            if not _core.is_pipe_or_device(self._path):  # A reader expects one document.
                self._write()
        except Error as error:
            if not self._was_saved:
                raise _NotWritten(error) from error
            note(f"{error}. It will be tried again")  # Windows refuses while a viewer has it open.
        self._was_saved = True

    def _write(self) -> None:
        with writing(self._path) as file:
            file.write(json.dumps(self.document, indent=1).encode() + b"\n")


def _describe_sweep(sweep: Sweep) -> Document:
    runs = sweep.outcomes
    forms = {}
    for kind in sorted({run.kind for run in runs if run.kind}):
        own = [run for run in runs if run.kind == kind]
        forms[kind] = {
            "runs": len(own),
            "error": max(run.error for run in own),
            "element_error": max(run.element_error for run in own),
        }
    return {
        "blocks": len({run.seed for run in runs}),
        "runs": len(runs),
        "seconds": round(sweep.seconds),
        "cpu_runs": sum(run.used_cpu for run in runs),
        "plainer_runs": sum(run.used_plainer_kernels for run in runs),
        "failures": [
            {
                "seed": run.seed,
                "form": run.form,
                "block": run.description,
                "wrong": run.is_wrong,
                "failure": anonymous(run.failure),
                "repeat": sweep.repeat_command(run.seed),
            }
            for run in runs
            if run.failure
        ],
        "forms": forms,
        "variants": dict(sorted(Counter(name for run in runs for name in run.variants).items())),
    }
