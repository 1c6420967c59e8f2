"""The routes of OpenAI's protocol."""

import asyncio
import base64
import contextlib
import functools
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from pumice._core import Error
from pumice.llm import Generation, LanguageModel
from pumice.serve import _requests
from pumice.serve._embedding_model import EmbeddingModel
from pumice.serve._http import EventStream, Guard, RefusalError, json_response, on_leaving
from pumice.serve._replies import Reply
from pumice.serve._scheduling import Job, Worker
from pumice.speech import SpeechModel

Result = TypeVar("Result")
_KINDS: dict[type, str] = {
    LanguageModel: "generate text",
    EmbeddingModel: "embed",
    SpeechModel: "transcribe",
}
_DEFAULT_COMPLETION_TOKENS = 16
_MOST_GENERATIONS = 128
_MOST_AUDIO_SECONDS = 2 * 3600  # A small file can hold days of silence.
_LOCAL_PAGES = Middleware(
    CORSMiddleware,
    allow_origin_regex=r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?",
    allow_methods=["GET", "POST"],
    allow_headers=["*"],
)


async def _refuse(_: Request, error: Exception) -> Response:
    return RefusalError.of(error).response()


async def _in_turn(
    request: Request, worker: Worker, work: Callable[[Callable[..., None]], Result]
) -> Result:
    """`work` is given a function to call now and then, which raises once the client has left."""
    has_left = threading.Event()

    def check(*_: Any) -> None:
        if has_left.is_set():
            raise ClientDisconnect

    def stop() -> None:
        has_left.set()
        future.cancel()

    future = worker.call(lambda: work(check))
    with on_leaving(request, stop):
        await asyncio.wait([future])
        check()
    return future.result()


class Routes:
    def __init__(self, models: Mapping[str, Any], queue: int) -> None:
        if not models or not all(type(model) in _KINDS for model in models.values()):
            raise Error("a server takes, by name, one or more models from pumice.serve.load")
        workers = {model: Worker(model, queue) for model in models.values()}
        self._workers = {name: workers[model] for name, model in models.items()}
        self._started = int(time.time())

    def application(self, api_key: str | None, most_bytes: int, is_local: bool) -> Starlette:
        post = functools.partial(Route, methods=["POST"])
        routes = [
            Route("/health", self._health),
            Route("/v1/health", self._health),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._model),
            post("/v1/chat/completions", self._chat),
            post("/v1/completions", self._complete),
            post("/v1/embeddings", self._embed),
            post("/v1/audio/transcriptions", functools.partial(self._transcribe, None)),
            post("/v1/audio/translations", functools.partial(self._transcribe, "translate")),
        ]
        known = ClientDisconnect, Error, Exception, HTTPException, RefusalError, ValidationError
        return Starlette(
            routes=routes,
            middleware=[_LOCAL_PAGES, Middleware(Guard, api_key, most_bytes, is_local)],
            exception_handlers=dict.fromkeys(known, _refuse),
        )

    async def _health(self, _: Request) -> Response:
        requests = sum(worker.requests for worker in {*self._workers.values()})
        return json_response({"status": "ok", "requests": requests})

    def _described(self, name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": self._started, "owned_by": "pumice"}

    async def _models(self, _: Request) -> Response:
        return json_response({"object": "list", "data": [*map(self._described, self._workers)]})

    async def _model(self, request: Request) -> Response:
        return json_response(self._described(self._find(request.path_params["name"], object)[0]))

    def _find(self, name: str | None, kind: type) -> tuple[str, Worker]:
        """A request may leave the name out where only one model suits it."""
        suited = [own for own, worker in self._workers.items() if isinstance(worker.model, kind)]
        if name is None and len(suited) != 1:
            raise RefusalError(400, "the request must name its model", param="model")
        name = suited[0] if name is None else name
        if name not in self._workers:
            message = f"there is no model {name!r:.200}; this server has {', '.join(self._workers)}"
            raise RefusalError(404, message, "model_not_found", "model")
        if name not in suited:
            raise RefusalError(400, f"the model {name} does not {_KINDS[kind]}", param="model")
        return name, self._workers[name]

    async def _chat(self, request: Request) -> Response:
        body = _requests.Chat.read(await request.body())

        def start(model: LanguageModel) -> list[Generation]:
            prompt: Any = [message.for_template() for message in body.messages]
            if not model.has_chat_template and [own["role"] for own in prompt] == ["user"]:
                prompt = prompt[0]["content"]
            limits = body.max_completion_tokens, body.max_tokens, model.context_length + 1
            most = next(limit for limit in limits if limit is not None)
            return [
                model.stream(prompt, max_new_tokens=most, **body.settings(i))
                for i in range(body.n or 1)
            ]

        return await self._generate(request, body, start, [""])

    async def _complete(self, request: Request) -> Response:
        body = _requests.Completion.read(await request.body())
        prompts = _requests.listed(body.prompt, "prompt")
        if len(prompts) * (body.n or 1) > _MOST_GENERATIONS:
            raise RefusalError(
                400, f"a request may ask for {_MOST_GENERATIONS} texts", param="prompt"
            )
        if body.echo and not isinstance(prompts[0], str):
            raise RefusalError(400, "echo needs a prompt of text", param="echo")
        most = _DEFAULT_COMPLETION_TOKENS if body.max_tokens is None else body.max_tokens

        def start(model: LanguageModel) -> list[Generation]:
            return [
                model.stream(prompt, max_new_tokens=most, chat=False, **body.settings(i))
                for prompt in prompts
                for i in range(body.n or 1)
            ]

        return await self._generate(
            request, body, start, [own if body.echo else "" for own in prompts]
        )

    async def _generate(
        self,
        request: Request,
        body: _requests.Chat | _requests.Completion,
        start: Callable[[LanguageModel], list[Generation]],
        openings: list[str],
    ) -> Response:
        name, worker = self._find(body.model, LanguageModel)
        with contextlib.ExitStack() as held:
            held.enter_context(worker.admission())
            job = Job(await asyncio.to_thread(start, worker.model), bool(body.stream))
            held.enter_context(on_leaving(request, job.close))
            worker.generate(job)
            reply = Reply(body, name, job, [text for text in openings for _ in range(body.n or 1)])
            if body.stream:
                return EventStream(reply.events(), held.pop_all())
            return json_response(await reply.whole())

    async def _embed(self, request: Request) -> Response:
        body = _requests.Embedding.read(await request.body())
        name, worker = self._find(body.model, EmbeddingModel)
        texts = _requests.listed(body.input, "input")
        if "" in texts:
            raise RefusalError(400, "an input is empty", param="input")
        with worker.admission():
            tokens = await asyncio.to_thread(lambda: worker.model.tokenize(texts))
            vectors = await _in_turn(
                request, worker, lambda check: worker.model.embed(tokens, check)
            )
        if (size := body.dimensions or vectors.shape[1]) > vectors.shape[1]:
            raise RefusalError(
                400, f"this model has only {vectors.shape[1]} dimensions", param="dimensions"
            )
        if size < vectors.shape[1]:  # Each keeps its length, which is 1 for most models.
            whole, kept = (
                np.linalg.norm(own, axis=1, keepdims=True) for own in (vectors, vectors[:, :size])
            )
            vectors = vectors[:, :size] * (whole / np.maximum(kept, 1e-12))
        is_bytes, count = body.encoding_format == "base64", sum(map(len, tokens))
        data = [
            {
                "object": "embedding",
                "index": index,
                "embedding": base64.b64encode(row).decode() if is_bytes else row.tolist(),
            }
            for index, row in enumerate(vectors)
        ]
        usage = {"prompt_tokens": count, "total_tokens": count}
        return json_response({"object": "list", "data": data, "model": name, "usage": usage})

    async def _transcribe(self, task: str | None, request: Request) -> Response:
        async with request.form(max_files=1, max_fields=32) as form:
            listed = {"timestamp_granularities": form.getlist("timestamp_granularities[]")}
            body, file = (
                _requests.Transcription.model_validate({**form, **listed}),
                form.get("file"),
            )
            if not isinstance(file, UploadFile):
                raise RefusalError(
                    400, "the request must be a form that has the audio as its file", param="file"
                )
            if body.stream:
                raise RefusalError(
                    400, "transcripts are not streamed", "unsupported_parameter", "stream"
                )
            worker, wanted = self._find(body.model, SpeechModel)[1], body.response_format
            settings = body.model_dump(include={"language", "prompt", "temperature"}) | {
                "task": task,
                "timestamps": wanted not in ("json", "text"),
                "most_seconds": _MOST_AUDIO_SECONDS,
            }
            with worker.admission():
                transcript = await _in_turn(
                    request,
                    worker,
                    lambda check: worker.model.transcribe(file.file, on_progress=check, **settings),
                )
        if wanted == "json":
            return json_response({"text": transcript.text})
        if wanted != "verbose_json":
            return PlainTextResponse(transcript.format(wanted))
        segments = [{"id": index, **own._asdict()} for index, own in enumerate(transcript.segments)]
        language = worker.model.languages[transcript.language]
        own = {"task": task or "transcribe", "language": language, "segments": segments}
        return json_response(transcript._asdict() | own)
