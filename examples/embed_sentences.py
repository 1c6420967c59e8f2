"""Ranks sentences by meaning, with one model for every batch size and length."""

from typing import Any

import numpy as np
import torch
import transformers

import pumice

NAME = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
module = transformers.AutoModel.from_pretrained(NAME).eval()

example = tokenizer(["two short", "example sentences"], padding=True, return_tensors="pt")
sizes = {0: torch.export.Dim("batch", max=256), 1: torch.export.Dim("length", max=512)}
model = pumice.compile(module, kwargs=example, dynamic_shapes=dict.fromkeys(example, sizes))


def embed(sentences: list[str]) -> Any:
    tokens = tokenizer(sentences, padding=True, truncation=True, return_tensors="np")
    total = (model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
    return total / np.linalg.norm(total, axis=1, keepdims=True)


question = "Which rock floats?"
answers = [
    "The train to Lyon leaves at nine.",
    "Pumice is a volcanic rock so full of bubbles that it floats on water.",
    "Granite is hard.",
]
scores = embed(answers) @ embed([question])[0]
print(question)
for index in np.argsort(-scores):
    print(f"{scores[index]:6.2f}  {answers[index]}")
