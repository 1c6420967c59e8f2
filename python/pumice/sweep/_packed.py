"""The weights that the option `weights` gives a model, decoded in PyTorch from its packed file.

This follows docs/quantisation.md, and shares nothing with the engine's kernels.
"""

import json
import math
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import pumice


def _codes(planes: list[Tensor], bits: int, length: int) -> Tensor:
    """From the bytes of each plane, as [rows, words, 4]."""
    if bits == 8:
        return planes[0].flatten(1)
    codes = torch.stack([planes[0] & 15, planes[0] >> 4], 2).flatten(1)
    if extra := bits - 4:
        shifts = [4 * half + run for run in range(0, 4, extra) for half in (0, 1)]
        high = torch.stack([planes[1] >> shift & (1 << extra) - 1 for shift in shifts], 2)
        codes |= high.flatten(1)[:, :length] << 4
    return codes


def _decoded(data: Tensor, entry: Mapping[str, Any], shape: list[int]) -> Tensor:
    bits, size, length = entry["code_bits"], entry["group_size"], shape[-1]
    rows, groups = math.prod(shape[:-1]), -(-length // size)

    def read(offset: int, *sizes: int) -> Tensor:
        return data[offset : offset + math.prod(sizes)].view(sizes).to(torch.get_default_device())

    *starts, last = entry["planes"]
    widths = [8] if bits == 8 else [4, bits - 4]
    planes = [
        read(start, rows, -(-groups * size * width // 32), 4)
        for start, width in zip(starts, widths, strict=False)
    ]
    codes = _codes(planes, bits, groups * size).view(rows, groups, size).float()
    if entry["scales"] == "min_max":
        step, base = read(last, rows, groups, 4).view(torch.bfloat16).float().split(1, 2)
        weights = codes * step + base
    else:
        scale = read(last, rows, groups, 2).view(torch.int16).int() & 0xFFFF
        step = (1 + (scale >> 6 & 15) / 16) * 2.0 ** ((scale >> 10) - 40)
        weights = (codes - (scale & 63) * 2**bits / 64) * step
    weights = weights.flatten(1)[:, :length]
    if entry["column_scales"] is not None:
        weights = weights * read(entry["column_scales"], 2 * length).view(torch.bfloat16)
    return weights.reshape(shape)


def read_index(data: bytes | bytearray) -> Any:
    return json.loads(data[-16 - int.from_bytes(data[-16:-8], "little") : -16])


def unpack_into(module: nn.Module, packed: Path) -> int:
    """Overwrites the weights of `module` that the file has rounded, and says how many those are."""
    data = bytearray(packed.read_bytes())
    tensors = module.state_dict()
    entries = [e for own in read_index(data)["weights"].values() for e in own.values()]
    for entry in entries:
        weight = tensors[entry["name"]].mT if entry["transposed"] else tensors[entry["name"]]
        weight.copy_(_decoded(torch.frombuffer(data, dtype=torch.uint8), entry, list(weight.shape)))
    return len(entries)


def round_weights(module: nn.Module, path: Path, **options: Any) -> int:
    """The same, from the file that `module` was exported to."""
    with tempfile.TemporaryDirectory() as folder:
        pumice.pack(path, Path(folder) / "packed", **options)
        return unpack_into(module, Path(folder) / "packed")
