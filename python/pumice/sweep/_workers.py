"""Hands blocks to worker processes, and replaces any that dies or hangs."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from typing import NamedTuple

from pumice import DeviceError
from pumice.sweep._child import Child
from pumice.sweep._forms import RUNS_PER_BLOCK
from pumice.sweep._outcome import Outcome


class Settings(NamedTuple):
    device: str | None
    is_small: bool
    timeout: float
    """How many seconds a worker may be silent."""


def _serve(pipe: Connection, settings: Settings, folder: str) -> None:
    from pumice.sweep._worker import serve  # Only workers need PyTorch, which is slow to import.

    serve(pipe, settings, folder)


class _Worker(Child):
    def __init__(self, settings: Settings, folder: str) -> None:
        super().__init__(_serve, settings, folder)
        self.running: Outcome | None = None
        self.next_form = RUNS_PER_BLOCK


def run_blocks(
    seeds: Iterator[int], jobs: int, settings: Settings, on_open: Callable[[str], None]
) -> Iterator[Outcome]:
    """Gives each run's outcome as it comes. `on_open` is told the device by each new worker."""
    resumed: list[tuple[int, int]] = []  # Seeds, and the form after the one that lost a worker.
    with tempfile.TemporaryDirectory(prefix="pumice-sweep-", ignore_cleanup_errors=True) as folder:
        workers = [_Worker(settings, folder) for _ in range(jobs)]
        try:
            while workers:
                wait([worker.pipe for worker in workers], timeout=1)
                for worker in list(workers):
                    word, value = worker.receive(settings.timeout)
                    if word == "refused":
                        raise value
                    if word == "opened":
                        on_open(value)
                    elif word == "started":
                        worker.running, worker.next_form = value[0], value[1] + 1
                    elif word == "finished":
                        yield value
                    elif word == "idle":
                        seed, first = resumed.pop() if resumed else (next(seeds, None), 0)
                        if seed is None:
                            workers.remove(worker)
                            worker.end()
                        else:
                            worker.running, worker.next_form = Outcome(seed), RUNS_PER_BLOCK
                            with contextlib.suppress(OSError):  # `receive` tells of its death.
                                worker.pipe.send((seed, first))
                    elif word == "lost":
                        if worker.running is None:
                            raise DeviceError(f"the device could not be opened: {value}")
                        worker.running.failure = value
                        yield worker.running
                        if worker.next_form < RUNS_PER_BLOCK:
                            resumed.append((worker.running.seed, worker.next_form))
                        worker.end()
                        workers[workers.index(worker)] = _Worker(settings, folder)
        finally:
            for worker in workers:
                worker.end()
