"""The ways in which one block is saved and loaded."""

import random
from typing import NamedTuple

TARGETS = ("android-baseline", "adreno", "mali", "apple", "intel-xe", "amd-rdna3", "nvidia-hopper")
# "float16" and "bfloat16" are models that are saved so, and "fp16" and "bf16" are the option.
_PRECISIONS = ("fp32", "fp16", "float16")
RUNS_PER_BLOCK = 9


class Form(NamedTuple):
    precision: str
    weight_bits: int | None = None
    group_size: int | None = None
    target: str | None = None

    @property
    def options(self) -> dict[str, str | int | None]:
        """For `pumice.load`."""
        return {
            "precision": self.precision if self.precision in ("fp16", "bf16") else None,
            "weights": self.weight_bits and f"int{self.weight_bits}",
            "weight_group_size": self.group_size,
            "target": self.target,
        }

    @property
    def kind(self) -> str:
        return f"{self.precision}, int{self.weight_bits}" if self.weight_bits else self.precision

    def __str__(self) -> str:
        groups = f" in groups of {self.group_size}" if self.weight_bits else ""
        return self.kind + groups + (f", within {self.target}" if self.target else "")


def forms_for(seed: int, has_layer_weights: bool) -> list[Form]:
    """Each precision on the plain device, low-bit weights if they apply, some targets, bfloat16."""
    draw = random.Random(f"forms {seed}")

    def varied(bits: int | None, target: str | None = None) -> Form:
        precision = draw.choice([*_PRECISIONS, "fp16"])
        return Form(precision, bits, bits and draw.choice([32, 32, 8, 64, 128]), target)

    forms = [Form(precision) for precision in _PRECISIONS]
    forms += [varied(8), varied(4)] if has_layer_weights else []
    for target in draw.sample(TARGETS, RUNS_PER_BLOCK - 1 - len(forms)):
        forms.append(varied(draw.choice([None, None, 8, 4]) if has_layer_weights else None, target))
    bits = draw.choice([None, None, None, 4]) if has_layer_weights else None
    return [*forms, Form(draw.choice(["bf16", "bfloat16"]), bits, bits and 32)]
