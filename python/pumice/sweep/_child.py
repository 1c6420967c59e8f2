"""A process that may crash or hang in a driver, and the pipe to it."""

import multiprocessing
import signal
import time
from collections.abc import Callable
from typing import Any


def _start(target: Callable[..., None], *arguments: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Its parent ends it.
    target(*arguments)


class Child:
    """Runs `target(pipe, *arguments)`, which sends pairs of a word and a value."""

    def __init__(self, target: Callable[..., None], *arguments: Any) -> None:
        # Neither Vulkan nor CUDA survives a fork, and Windows has none.
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        arguments = (target, theirs, *arguments)
        self.process = context.Process(target=_start, args=arguments, daemon=True)
        self.process.start()
        theirs.close()
        self.heard_at = time.monotonic()

    def receive(self, timeout: float) -> tuple[str, Any]:
        """Its next message, "busy" if there is none yet, or "lost" and why."""
        try:
            if self.pipe.poll():
                self.heard_at = time.monotonic()
                message: tuple[str, Any] = self.pipe.recv()
                return message
        except (EOFError, OSError):
            self.process.join(5)
            return "lost", f"the worker died with status {self.process.exitcode}"
        if time.monotonic() > self.heard_at + timeout:
            return "lost", f"the worker did not answer for {timeout:g} s"
        return "busy", None

    def end(self) -> None:
        self.process.kill()
        self.process.join(5)
        self.pipe.close()
