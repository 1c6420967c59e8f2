"""Times `pumice.serve` beside `llama-server` on one GGUF file, or holds it under load.

llama.cpp's commands must be on the path. With no file, it makes one of Llama-3.2-1B's shape.
docs/serving.md describes the method. Exits with 1 if a check fails.
"""

import argparse
import contextlib
import http.client
import json
import random
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

# Greedy choices among random logits are near ties, which another order of summing may turn. Wrong
# logits would agree on none.
_LEAST_AGREEMENT = 0.5
_MOST_GROWTH = 0.05
_PLAIN_TOKENS = range(300, 20_000)


class Reply(NamedTuple):
    opening: str
    tokens: int
    seconds_to_first: float


class Server(NamedTuple):
    port: int
    pid: int

    def connect(self) -> contextlib.closing[http.client.HTTPConnection]:
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=600))

    def health(self) -> Any:
        with contextlib.suppress(OSError), self.connect() as connection:
            connection.request("GET", "/health")
            response = connection.getresponse()
            return json.load(response) if response.status == 200 else None

    def complete(self, prompt: list[int], count: int, leaves: bool = False, **more: Any) -> Reply:
        body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "stream": True, **more}
        body["stream_options"] = {"include_usage": True}
        start, opening, seconds = time.perf_counter(), "", 0.0
        with self.connect() as connection:
            headers = {"Content-Type": "application/json"}
            connection.request("POST", "/v1/completions", json.dumps(body), headers)
            response = connection.getresponse()
            for line in response:
                if line.startswith(b"data: {"):
                    seconds, last = time.perf_counter() - start, line
                    opening = "".join(own["text"] for own in json.loads(line[6:])["choices"])
                    break
            if leaves:
                return Reply(opening, 0, seconds)
            *_, last, end = [last, *response.read().strip().split(b"\n\n")]
        usage = json.loads(last.strip()[6:])["usage"]
        if end.strip() != b"data: [DONE]" or usage["prompt_tokens"] != len(prompt):
            raise RuntimeError(f"a reply ended with {last!r}")
        return Reply(opening, usage["completion_tokens"], seconds)

    def megabytes(self) -> float:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(re.findall(r"VmRSS:\s*(\d+)", status)[0]) * 1024 / 1e6


@contextlib.contextmanager
def started(*command: object) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(words, stdout=log, stderr=log) as process,
    ):
        try:
            server = Server(port, process.pid)
            while not server.health():
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{words[0]} ended:\n{log.read()[-2000:].decode()}")
                time.sleep(0.1)
            yield server
        finally:
            process.terminate()


def measure(server: Server, clients: int, given: argparse.Namespace) -> tuple[float, list[Reply]]:
    """Tokens a second in the median round. No two prompts begin alike, so no cache helps."""
    rng, rates, replies = random.Random(clients), [], list[Reply]()
    with ThreadPoolExecutor(clients) as pool:
        for _ in range(1 + given.rounds):
            prompts = [rng.choices(_PLAIN_TOKENS, k=given.prompt) for _ in range(clients)]
            start = time.perf_counter()
            own = [*pool.map(lambda prompt: server.complete(prompt, given.tokens), prompts)]
            rates.append(sum(reply.tokens for reply in own) / (time.perf_counter() - start))
            replies += own
    return statistics.median(rates[1:]), replies[clients:]


def compare(ours: list[object], path: Path, given: argparse.Namespace) -> bool:
    theirs = ["llama-server", "-m", path, "-np", given.slots, "-c", given.slots * given.cache]
    theirs += ["-ngl", 0, "-dev", "none"] if given.device == "cpu" else ["-ngl", 99]
    commands = {
        "Pumice": ours,
        **{f"llama.cpp -fa {fa}": [*theirs, "-fa", fa] for fa in ("on", "off")},
    }
    rates, openings = dict[tuple[str, int], float](), dict[str, list[str]]()
    for name, command in commands.items():
        with started(*command) as server:
            for clients in given.clients:
                rates[name, clients], replies = measure(server, clients, given)
                openings.setdefault(name, []).extend(reply.opening for reply in replies)
                wait = statistics.median(reply.seconds_to_first for reply in replies)
                print(
                    f"{name:18}{clients:3} clients {rates[name, clients]:8.1f} tokens a second, "
                    f"the first after {1000 * wait:.1f} ms",
                    flush=True,
                )
    own, *peers = commands
    for clients in given.clients:
        ratio = rates[own, clients] / max(rates[peer, clients] for peer in peers)
        print(f"{clients} clients: {ratio:.2f} times llama.cpp's best")
    share = statistics.mean(a == b for a, b in zip(openings[own], openings[peers[0]], strict=True))
    print(f"{share:.0%} of the replies begin alike")
    return share >= _LEAST_AGREEMENT


def hold(server: Server, given: argparse.Namespace) -> bool:
    """Clients ask for texts of all lengths, half of them sampled, and leave one in ten early."""
    end = time.monotonic() + given.hold

    def client(seed: int) -> list[Reply]:
        rng, replies = random.Random(seed), []
        while time.monotonic() < end:
            prompt = rng.choices(_PLAIN_TOKENS, k=rng.randint(1, 2 * given.prompt))
            settings = rng.choice([{}, {"temperature": 1, "top_p": 0.9, "presence_penalty": 1}])
            count, leaves = rng.randint(1, given.tokens), rng.random() < 0.1
            replies.append(server.complete(prompt, count, leaves, **settings))
        return replies

    with ThreadPoolExecutor(32) as pool:
        clients, sizes = [pool.submit(client, seed) for seed in range(32)], []
        for _ in range(5):
            time.sleep(given.hold / 5)
            sizes.append(server.megabytes())
    replies = [reply for own in clients for reply in own.result()]  # A lost one raises.
    time.sleep(1)
    left, tokens = server.health()["requests"], sum(reply.tokens for reply in replies)
    print(f"32 clients made {len(replies)} requests for {tokens} tokens; {left} are left")
    print("resident MB after each fifth of the time:", *(f"{size:.0f}" for size in sizes))
    return left == 0 and sizes[-1] <= (1 + _MOST_GROWTH) * sizes[1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("file", nargs="?", type=Path, help="a .gguf file, or with --hold any model")
    add("--device", help="a Vulkan device's index or name, or cpu")
    add("--clients", type=int, nargs="+", default=[1, 8])
    add("--slots", type=int, default=8)
    add("--cache", type=int, default=1024, help="tokens in each slot")
    add("--prompt", type=int, default=128)
    add("--tokens", type=int, default=256)
    add("--rounds", type=int, default=5, help="after one that warms up")
    add("--hold", type=float, metavar="SECONDS", help="keep Pumice alone busy with 32 clients")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = given.file
        if path is None:
            from against_llama_cpp import rounded_random_model

            path = rounded_random_model(Path(folder), "Q4_K_M", layers=16)
        ours: list[object] = [sys.executable, "-m", "pumice.serve", path, "--dtype=float16"]
        ours += ["--slots", given.slots, "--context-length", given.cache]
        ours += ["--device", given.device] if given.device else []
        ours += [] if given.device == "cpu" else ["--precision=fp16"]
        if not given.hold:
            return 0 if compare(ours, path, given) else 1
        with started(*ours):  # The one that is measured then has no PyTorch in it.
            pass
        with started(*ours) as server:
            return 0 if hold(server, given) else 1


if __name__ == "__main__":
    sys.exit(main())
