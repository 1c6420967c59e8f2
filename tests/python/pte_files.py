"""The files under tests/pte, and the calls that were recorded with them."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

FILES = Path(__file__).parents[1] / "pte"


def recorded_calls(name):
    """The inputs and outputs of each call, in order."""
    calls = defaultdict(lambda: {"input": [], "output": []})
    for key, array in np.load(FILES / f"{name}.npz").items():
        if key == "steps":
            continue
        number, kind, _ = key.split()
        tensor = torch.from_numpy(array)
        # NumPy has no bfloat16.
        calls[number][kind].append(tensor.view(torch.bfloat16) if array.dtype == "u2" else tensor)
    return [(call["input"], call["output"]) for call in calls.values()]


def recorded_steps(name):
    """For each output, the scale of the fixed grid that it lies on, or else 0."""
    return np.load(FILES / f"{name}.npz")["steps"].tolist()
