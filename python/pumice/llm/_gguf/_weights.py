"""Puts the tensors of a GGUF file into a transformers model, and widens no matrix."""

from typing import Any

import gguf
import torch
import transformers
from transformers.initialization import no_init_weights
from transformers.pytorch_utils import Conv1D

from pumice import _ggml
from pumice._core import Error
from pumice.llm._gguf._reader import Contents, shape_of

_DIVISORS = "rope_freqs.weight"
# Their rotary embedding turns neighbours, where transformers' turns the two halves of a head.
_WITH_INTERLEAVED_HEADS = ("llama", "smollm3")


def _names_in_file(name: str, names: Any) -> list[str]:
    if name.endswith("experts.gate_up_proj"):
        halves = (name.replace("gate_up", half) for half in ("gate", "up"))
        return [f"{names.get_name(half)}.weight" for half in halves]
    own = names.get_name(name, try_suffixes=(".weight", ".bias")) or name
    return [own if own.endswith((".weight", ".bias")) else f"{own}.weight"]


class _Filler:
    def __init__(self, contents: Contents, architecture: str, config: Any) -> None:
        self._contents, self._architecture, self._config = contents, architecture, config
        self.unused = set(contents.tensors)
        self._stored: dict[str, Any] = {}  # so that a tied table stays one tensor

    def fill(self, module: Any, attribute: str, names: list[str]) -> None:
        path, old = self._contents.path, getattr(module, attribute)
        is_transposed = isinstance(module, Conv1D) and old.dim() == 2
        wanted = list(old.shape[::-1] if is_transposed else old.shape)
        if len(names) > 1:
            wanted[1] //= len(names)
        for name in names:
            if name not in self._contents.tensors:
                raise Error(f"{path} lacks the tensor {name}")
            if (shape := shape_of(self._contents.tensors[name])) != wanted:
                raise Error(f"{path} has {name} of shape {shape}, but its keys say {wanted}")
        self.unused -= set(names)
        if old.dim() == 1:
            values = self._in_order(names[0], torch.from_numpy(self._contents.floats(names[0])))
            has_one_added = self._architecture.startswith("gemma") and "norm" in names[0]
            old.data = (values - 1 if has_one_added else values).to(old.dtype)
            return
        kinds = {self._contents.tensors[name].tensor_type.name for name in names}
        if len(kinds) > 1:
            raise Error(f"{path} has {' and '.join(names)} in different types; accepted is one")
        if names[0] not in self._stored:
            parts = [self._in_order(name, self._as_stored(name)) for name in names]
            self._stored[names[0]] = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        _ggml.store_as(module, attribute, self._stored[names[0]], kinds.pop(), is_transposed)

    def _as_stored(self, name: str) -> Any:
        tensor = self._contents.tensors[name]
        stored = torch.from_numpy(tensor.data)
        return stored.view(torch.bfloat16) if tensor.tensor_type.name == "BF16" else stored

    def _in_order(self, name: str, rows: Any) -> Any:
        """Whole rows move, so blocks stay as they are."""
        is_turned = ".attn_q." in name or ".attn_k." in name
        if not is_turned or self._architecture not in _WITH_INTERLEAVED_HEADS:
            return rows
        return rows.unflatten(0, (-1, self._config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)


def model_of(contents: Contents, architecture: str, config: Any, dtype: str) -> Any:
    # Its parameters are never touched, and so take no memory.
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    kind = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    filler = _Filler(contents, architecture, config)
    for name in [name for name, _ in model.named_parameters(remove_duplicate=False)]:
        path, _, attribute = name.rpartition(".")
        is_tied = path == "lm_head" and config.tie_word_embeddings
        in_file = ["token_embd.weight"] if is_tied else _names_in_file(name, names)
        filler.fill(model.get_submodule(path), attribute, in_file)

    if _DIVISORS in filler.unused and architecture in _WITH_INTERLEAVED_HEADS:
        filler.unused.remove(_DIVISORS)
        frequencies, divisors = model.model.rotary_emb.inv_freq, contents.floats(_DIVISORS)
        if divisors.shape != frequencies.shape:
            raise Error(f"{contents.path} needs {len(frequencies)} numbers in {_DIVISORS}")
        frequencies /= torch.from_numpy(divisors)
    if filler.unused:
        raise Error(
            f"{contents.path} has the tensor {min(filler.unused)}, which {architecture} lacks"
        )
    return model
