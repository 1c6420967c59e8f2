"""Ranks sentences by meaning, with one graph for every batch size and length."""

from sentence_transformers import SentenceTransformer

import pumice

model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
pumice.accelerate(model)

question = "Which rock floats?"
answers = [
    "The train to Lyon leaves at nine.",
    "Pumice is a volcanic rock so full of bubbles that it floats on water.",
    "Granite is hard.",
]
scores = model.similarity(model.encode([question]), model.encode(answers))[0].tolist()
print(question)
for score, answer in sorted(zip(scores, answers, strict=True), reverse=True):
    print(f"{score:6.2f}  {answer}")
