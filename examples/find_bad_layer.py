"""Finds the layers of Flan-T5 that overflow in half precision, and moves them to the CPU.

python find_bad_layer.py [DEVICE]. With no GPU, name the software driver: llvmpipe.
"""

import json
import shlex
import subprocess
import sys
import tempfile

import numpy as np
import torch
import transformers

NAME = "google/flan-t5-small"
encoder = transformers.T5EncoderModel.from_pretrained(NAME).eval()
text = "translate English to German: The house is wonderful."
ids = transformers.AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids

with tempfile.TemporaryDirectory() as folder:
    torch.export.save(torch.export.export(encoder, (ids,)), f"{folder}/t5.pt2")
    np.save(f"{folder}/ids.npy", ids)
    command = ["pumice", "check", "t5.pt2", "-i", "ids.npy", "--precision", "fp16"]
    command += ["--device", sys.argv[1]] if len(sys.argv) > 1 else []
    blocked: list[str] = []
    while True:
        words = command + (["--module-path-blocklist", ",".join(blocked)] if blocked else [])
        print(f"$ {shlex.join(words)}", flush=True)
        done = subprocess.run([*words, "--json"], cwd=folder, stdout=subprocess.PIPE)
        if done.returncode != 1:
            break
        # Its result goes on down the residual path, so the rest of its block moves too.
        mismatch = json.loads(done.stdout)["first_mismatch"]
        path = mismatch["ops"][-1]["module_path"]
        print(f"  {path}: {mismatch['fault'] or mismatch['error']}")
        blocked.append(".".join(path.split(".")[:3]))
    done.check_returncode()
    error = json.loads(done.stdout)["outputs"][0]["error"]
    print(f"  It matches the CPU, with an error of {error:.1e}.")
