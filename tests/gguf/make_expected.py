"""Writes `expected.json`: what llama.cpp gives. Its commands must be on the path."""

import json
import subprocess
import tempfile
from pathlib import Path

import gguf_files
import numpy as np

KEPT_LOGITS = 48


def tokens_of(path, text, folder):
    (folder / "text").write_bytes(text.encode())
    command = ["llama-tokenize", "-m", path, "-f", folder / "text", "--ids", "--no-escape"]
    return json.loads(
        subprocess.run(command, check=True, capture_output=True).stdout.splitlines()[-1]
    )


def logits_of(path, folder):
    command = ["llama-debug", "-m", path, "-p", gguf_files.PROMPT, "--save-logits"]
    exact = ["-ngl", "0", "-dev", "none", "-fa", "off", "-ctk", "f32", "-ctv", "f32"]
    subprocess.run(
        [*command, *exact, "--logits-output-dir", folder], check=True, capture_output=True
    )
    logits = np.fromfile(folder / f"llamacpp-{path.stem}.bin", np.float32)
    return [float(f"{logit:.6g}") for logit in logits[-KEPT_LOGITS:]]


if __name__ == "__main__":
    lines = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for model in gguf_files.MODELS:
            path = gguf_files.write(folder / f"{model}.gguf", model, widened=True)
            tokens = [tokens_of(path, text, folder) for text in gguf_files.TEXTS]
            expected = {"tokens": tokens, "logits": logits_of(path, folder)}
            lines.append(f'"{model}": {json.dumps(expected, separators=(",", ":"))}')
    Path(__file__).with_name("expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
