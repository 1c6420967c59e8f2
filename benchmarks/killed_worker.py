"""Runs both examples for Ray on a local cluster, and kills a worker of each while it is busy.

Exits with 1 unless every row and every request gets the answer that one process gives.
"""

import argparse
import functools
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import openai
import ray
from ray import serve

from pumice import llm

EXAMPLES = Path(__file__).parents[1] / "examples/on_ray"
TOKENS = 12


def kill_one(kind: str) -> None:
    """Ray's public list of actors needs its dashboard."""
    actors = ray._private.state.actors(actor_state_name="ALIVE").values()
    actor = next(own for own in actors if kind in own["ActorClassName"])
    os.kill(actor["Pid"], signal.SIGKILL)
    print(f"killed {actor['ActorClassName']}, process {actor['Pid']}", flush=True)


def batch_answers(prompts: list[str], given: argparse.Namespace) -> list[Any]:
    from batch import answered

    rows = [{"id": index, "prompt": prompt} for index, prompt in enumerate(prompts)]
    blocks = ray.data.from_items(rows, override_num_blocks=-(-len(rows) // 32))
    done: list[Any] = []
    for row in answered(blocks, given.folder, 2, given.device, TOKENS).iter_rows():
        if not done:
            kill_one("Answer")
        done.append(row)
    return [row["answer"] for row in sorted(done, key=lambda row: row["id"])]


def served_answers(prompts: list[str], given: argparse.Namespace) -> list[Any]:
    from replicas import replicated

    serve.start(http_options={"host": "127.0.0.1", "port": given.port})
    serve.run(replicated(given.folder, 2, given.device))
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{given.port}/v1", api_key="none")
    create = functools.partial(
        client.chat.completions.with_raw_response.create,
        model=given.folder,
        max_tokens=TOKENS,
        temperature=0,
    )
    with ThreadPoolExecutor(16) as pool:
        asked = [pool.submit(create, messages=[{"role": "user", "content": p}]) for p in prompts]
        while sum(own.done() for own in asked) < len(asked) // 4:
            time.sleep(0.05)
        kill_one("Replica")
    replies = [own.result() for own in asked]
    print(f"the client sent {sum(own.retries_taken > 0 for own in replies)} requests again")
    serve.shutdown()
    return [own.parse().choices[0].message.content for own in replies]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="of a chat model, from --save")
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--device")
    parser.add_argument("--port", type=int, default=8000)
    given = parser.parse_args()
    prompts = [f"What is {row} plus {row % 7}?" for row in range(given.rows)]
    model = llm.load(given.folder, device=given.device)
    expected = model.generate_all(prompts, max_new_tokens=TOKENS)
    del model

    sys.path.insert(0, str(EXAMPLES))
    ray.init(
        "local",
        num_cpus=4,
        include_dashboard=False,
        runtime_env={"working_dir": str(EXAMPLES)},
        _node_ip_address="127.0.0.1",
    )
    is_whole = True
    for name, answers in [("Ray Data", batch_answers), ("Ray Serve", served_answers)]:
        found = answers(prompts, given)
        same = sum(ours == theirs for ours, theirs in zip(found, expected, strict=False))
        print(f"{name}: {len(found)} answers to {len(prompts)} prompts, {same} as expected")
        is_whole &= found == expected
    return 0 if is_whole else 1


if __name__ == "__main__":
    sys.exit(main())
