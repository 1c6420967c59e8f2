"""Who may wait for a model, and the thread that decodes all of its requests together."""

import asyncio
import collections
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from pumice._core import Error
from pumice.llm import Generation, LanguageModel
from pumice.serve._http import RefusalError

Result = TypeVar("Result")
_log = logging.getLogger("pumice.llm")


class Update(NamedTuple):
    choice: int
    text: str
    is_last: bool


class Job:
    """The generations of one request. Only the worker steps them, and only the loop reads them."""

    def __init__(self, generations: list[Generation], is_streamed: bool) -> None:
        self.generations, self._is_streamed = generations, is_streamed
        self._updates: collections.deque[Update] = collections.deque()
        self._loop, self._has_news = asyncio.get_running_loop(), asyncio.Event()
        self._is_closed = False

    def post(self, update: Update) -> None:
        if update.is_last or (update.text and self._is_streamed):
            self._updates.append(update)
            # Otherwise the loop is on its way to take this one too.
            if len(self._updates) == 1 and not self._is_closed:
                self._loop.call_soon_threadsafe(self._has_news.set)

    def close(self) -> None:
        self._is_closed = True
        for generation in self.generations:
            generation.close()
        self._has_news.set()

    async def updates(self) -> AsyncIterator[list[Update]]:
        going = len(self.generations)
        while going:
            await self._has_news.wait()
            self._has_news.clear()
            if self._is_closed:
                raise RefusalError(499, "the client has left")
            updates = []
            while self._updates:
                updates.append(self._updates.popleft())
            going -= sum(update.is_last for update in updates)
            if error := next(filter(None, (own.error for own in self.generations)), None):
                raise RefusalError(500, str(error))
            if updates:
                yield updates


class Worker:
    """All work on one model, in a thread of its own."""

    def __init__(self, model: Any, queue: int) -> None:
        self.model = model
        self.requests = 0
        """Running or waiting."""
        self._most = queue + getattr(model, "slots", 1)
        self._thread = ThreadPoolExecutor(1, "pumice-model")
        self._waiting: collections.deque[tuple[Job, int]] = collections.deque()
        self._will_decode = False

    @contextlib.contextmanager
    def admission(self) -> Iterator[None]:
        if self.requests >= self._most:
            raise RefusalError(
                429, f"this model has {self._most} requests already; try again soon", "queue_full"
            )
        self.requests += 1
        try:
            yield
        finally:
            self.requests -= 1

    def call(self, work: Callable[[], Result]) -> "asyncio.Future[Result]":
        return asyncio.wrap_future(self._thread.submit(work))

    def generate(self, job: Job) -> None:
        self._waiting.append((job, 0))
        # Under steady load the running turn never ends, so one for each request would pile up.
        if not self._will_decode:
            self._will_decode = True
            self._thread.submit(self._decode)

    def _decode(self) -> None:
        self._will_decode = False
        model: LanguageModel = self.model
        going: dict[Generation, tuple[Job, int]] = {}
        while going or self._waiting:
            while self._waiting and len(going) < model.slots:
                job, choice = self._waiting.popleft()
                going[job.generations[choice]] = job, choice
                if choice + 1 < len(job.generations):  # Requests take turns.
                    self._waiting.append((job, choice + 1))
            try:
                pieces = model.step([*going])
            except Exception as error:  # Each of them has an error now, and the next start afresh.
                _log.error("error: %s", error if isinstance(error, Error) else repr(error))
                pieces = [""] * len(going)
            for (generation, (job, choice)), piece in zip([*going.items()], pieces, strict=True):
                is_last = generation.stop_reason is not None
                job.post(Update(choice, piece, is_last))
                if is_last:
                    del going[generation]
