"""Answers each row's "prompt", on all the workers of a Ray cluster."""

import argparse
from typing import Any

import ray

from pumice import DeviceError, Error, llm


class Answer:
    """One for each worker. If that dies, Ray starts another and gives it the same rows again."""

    def __init__(self, folder: str, device: str | None, tokens: int) -> None:
        self.model, self.tokens = llm.load(folder, device=device), tokens

    def __call__(self, rows: dict[str, Any]) -> dict[str, Any]:
        prompts = [*rows["prompt"]]
        try:
            answers = self.model.generate_all(prompts, max_new_tokens=self.tokens)
            results = [(answer, "") for answer in answers]
        except Error:  # A bad prompt must not cost the others their answers.
            results = [*map(self.alone, prompts)]
        return rows | {"answer": [r[0] for r in results], "error": [r[1] for r in results]}

    def alone(self, prompt: str) -> tuple[str, str]:
        try:
            return self.model.generate(prompt, max_new_tokens=self.tokens), ""
        except DeviceError:
            raise
        except Error as error:
            return "", str(error)


def answered(rows: Any, folder: str, workers: int, device: str | None, tokens: int) -> Any:
    return rows.map_batches(
        Answer,
        fn_constructor_args=(folder, device, tokens),
        batch_size=32,
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_cpus=1,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="from --save, at a path that every machine has")
    parser.add_argument("input", help="a file of JSON lines, or a folder of them")
    parser.add_argument("output", help="a new folder, for the rows with their answers")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--device")
    parser.add_argument("--tokens", type=int, default=256)
    given = parser.parse_args()
    rows = ray.data.read_json(given.input, lines=True).repartition(target_num_rows_per_block=32)
    result = answered(rows, given.folder, given.workers, given.device, given.tokens)
    result.write_json(given.output, mode=ray.data.SaveMode.ERROR, force_ascii=False)
