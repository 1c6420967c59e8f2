"""Serves language, speech and embedding models with OpenAI's protocol, under /v1."""

import argparse
import os
import socket
import sys
from collections.abc import Sequence

from pumice import serve
from pumice._command import note
from pumice._core import Error
from pumice.llm import LanguageModel, _command_line
from pumice.llm._errors import failing_as, require_count

_SECONDS_TO_FINISH = 10


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m pumice.serve", description=__doc__)
    add = parser.add_argument
    add("model", nargs="+", help="Hugging Face names, folders or .gguf files. Each is its own id")
    add("--host", default="127.0.0.1", help="Default: %(default)s")
    add("--port", type=int, default=8000, help="0 takes any that is free. Default: %(default)s")
    add(
        "--api-key",
        metavar="KEY",
        default=os.environ.get("PUMICE_API_KEY"),
        help="Default: the variable PUMICE_API_KEY, which other users cannot see, or else none",
    )
    add(
        "--queue",
        type=int,
        default=serve.DEFAULT_QUEUE,
        metavar="N",
        help="How many requests may wait for a model. Default: %(default)s",
    )
    add(
        "--max-body-mb",
        type=int,
        default=serve.DEFAULT_BODY_MB,
        metavar="N",
        help="The largest request. Default: %(default)s",
    )
    _command_line.add_model_options(parser, slots=serve.DEFAULT_SLOTS)
    return parser


def _bound(host: str, port: int) -> socket.socket:
    with failing_as(f"listen on {host}, port {port}"):
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        if sys.platform != "win32":  # where it would let two servers share a port
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    return listener


def _load(name: str, given: argparse.Namespace) -> serve.Served:
    model = serve._model_of(_command_line.checkpoint_of(name, given))
    slots = f", {model.slots} at a time" if isinstance(model, LanguageModel) else ""
    note(f"{name} is on {model.device}{slots}")
    return model


def _work(given: argparse.Namespace) -> None:
    if given.save:
        if len(given.model) > 1:
            raise Error("--save takes one model")
        _command_line.checkpoint_of(given.model[0], given).save(given.save)
        return
    serve._require_packages()
    serve._check_limits(given.api_key, given.queue, given.max_body_mb)
    require_count("the port", given.port, least=0, most=65535)
    import uvicorn

    from pumice.serve._http import is_loopback

    # A port that is taken is known before the models load, and no client waits meanwhile.
    with _bound(given.host, given.port) as listener:
        host, port = listener.getsockname()[:2]
        app = serve.application(
            {name: _load(name, given) for name in dict.fromkeys(given.model)},
            api_key=given.api_key,
            queue=given.queue,
            max_body_mb=given.max_body_mb,
            is_local=is_loopback(host),
        )
        if not is_loopback(host) and not given.api_key:
            note("anyone who can reach this machine can use the models; --api-key prevents that")
        config = uvicorn.Config(
            app,
            log_level="warning",
            proxy_headers=False,
            timeout_graceful_shutdown=_SECONDS_TO_FINISH,
            # Longer than clients keep an idle connection, so that none is closed under a request.
            timeout_keep_alive=75,
        )
        listener.listen(config.backlog)
        note(f"listening on http://{f'[{host}]' if ':' in host else host}:{port}/v1")
        uvicorn.Server(config).run([listener])


def main(arguments: Sequence[str] | None = None) -> int:
    given = _parser().parse_intermixed_args(arguments)
    return _command_line.run(lambda: _work(given))


if __name__ == "__main__":
    sys.exit(main())
