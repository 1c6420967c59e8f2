"""Serves OpenAI's protocol from several replicas under Ray Serve, on 127.0.0.1:8000."""

import argparse
import os
from typing import Any

from ray import serve

import pumice.serve


class Replica:
    def __init__(self, folder: str, device: str | None, api_key: str | None) -> None:
        self.models = {folder: pumice.serve.load(folder, device=device)}
        self.api_key = api_key

    def __serve_build_asgi_app__(self) -> Any:
        return pumice.serve.application(self.models, api_key=self.api_key)


def replicated(folder: str, replicas: int, device: str | None) -> Any:
    # With Ray's default of five requests for a replica, its batch would never fill.
    deployment = serve.deployment(
        serve.ingress()(Replica), num_replicas=replicas, max_ongoing_requests=32
    )
    return deployment.bind(folder, device, os.environ.get("PUMICE_API_KEY"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="from --save, at a path that every machine has")
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--device")
    given = parser.parse_args()
    serve.start(http_options={"host": "127.0.0.1", "port": 8000})
    serve.run(replicated(given.folder, given.replicas, given.device), blocking=True)
