"""The transformers configuration that computes what llama.cpp does with a file.

transformers' own reader drops the scaling of rotary angles, and gives Gemma its default sizes.
"""

from collections.abc import Callable
from typing import Any

import transformers

from pumice._core import Error
from pumice.llm._gguf._reader import Keys

Fields = dict[str, Any]


def _rotary(keys: Keys) -> Fields:
    rotary = {"rope_type": "default", "rope_theta": keys.get("{}.rope.freq_base", float, 1e4)}
    kind = keys.get("{}.rope.scaling.type", str, "linear")
    factor = keys.get("{}.rope.scaling.factor", float, keys.get("{}.rope.scale_linear", float))
    if kind == "none" or factor in (None, 0, 1):
        return rotary
    if kind not in ("linear", "yarn"):
        raise Error(f"{keys.path} scales its rotary angles by {kind}; accepted are linear and yarn")
    rotary |= {"rope_type": kind, "factor": float(factor)}
    if kind == "yarn":
        length = keys.count("{}.context_length")
        original = keys.count("{}.rope.scaling.original_context_length", length)
        rotary["original_max_position_embeddings"] = original
    return rotary


def _like_llama(keys: Keys) -> Fields:
    width, heads = keys.count("{}.embedding_length"), keys.count("{}.attention.head_count")
    head_size = keys.count("{}.attention.key_length", width // heads)
    for name in ("attention.value_length", "rope.dimension_count"):
        if (size := keys.count("{}." + name, head_size)) != head_size:
            raise Error(f"{keys.path} has {size} as {name}; accepted is a head's size, {head_size}")
    return {
        "hidden_size": width,
        "intermediate_size": keys.count("{}.feed_forward_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.count("{}.attention.head_count_kv", heads),
        "head_dim": head_size,
        "rms_norm_eps": float(keys.required("{}.attention.layer_norm_rms_epsilon", float)),
        "rope_parameters": _rotary(keys),
    }


def _llama(keys: Keys) -> Fields:
    if keys.get("{}.expert_count", int):
        raise Error(f"{keys.path} is a llama with experts; of those, qwen3moe is accepted")
    return _like_llama(keys) | {
        "attention_bias": keys.get("blk.0.attn_q.bias", list) is not None,
        "mlp_bias": keys.get("blk.0.ffn_up.bias", list) is not None,
    }


def _qwen3_with_experts(keys: Keys) -> Fields:
    return _like_llama(keys) | {
        "num_experts": keys.count("{}.expert_count"),
        "num_experts_per_tok": keys.count("{}.expert_used_count"),
        "moe_intermediate_size": keys.count("{}.expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


def _gemma_with_windows(keys: Keys, window: int, period: int, layers_of_27b: int) -> Fields:
    fields, layers = _like_llama(keys), keys.count("{}.block_count")
    window = keys.get("{}.attention.sliding_window", int, window)
    period = keys.count("{}.attention.sliding_window_pattern", period)
    # No key has the scale of the scores, so llama.cpp goes by the number of layers.
    even_share = fields["hidden_size"] // fields["num_attention_heads"]
    return fields | {
        "query_pre_attn_scalar": even_share if layers == layers_of_27b else fields["head_dim"],
        "sliding_window": window or keys.count("{}.context_length"),
        "layer_types": [
            "sliding_attention" if window and (layer + 1) % period else "full_attention"
            for layer in range(layers)
        ],
    }


def _gemma2(keys: Keys) -> Fields:
    return _gemma_with_windows(keys, window=4096, period=2, layers_of_27b=46) | {
        "attn_logit_softcapping": float(keys.get("{}.attn_logit_softcapping", float, 50)),
        "final_logit_softcapping": float(keys.get("{}.final_logit_softcapping", float, 30)),
        "attn_implementation": "eager",  # The other leaves the cap out.
    }


def _gemma3(keys: Keys) -> Fields:
    local = {"rope_type": "default", "rope_theta": keys.get("{}.rope.freq_base_swa", float, 1e4)}
    return _gemma_with_windows(keys, window=0, period=6, layers_of_27b=62) | {
        "final_logit_softcapping": keys.get("{}.final_logit_softcapping", float) or None,
        "rope_parameters": {"full_attention": _rotary(keys), "sliding_attention": local},
    }


def _gpt2(keys: Keys) -> Fields:
    return {
        "n_embd": keys.count("{}.embedding_length"),
        "n_inner": keys.count("{}.feed_forward_length"),
        "n_head": keys.count("{}.attention.head_count"),
        "layer_norm_epsilon": float(keys.required("{}.attention.layer_norm_epsilon", float)),
    }


# For each architecture: transformers' name for it, and its own fields.
_ARCHITECTURES: dict[str, tuple[str, Callable[[Keys], Fields]]] = {
    "llama": ("llama", _llama),
    "smollm3": ("smollm3", _like_llama),
    "qwen2": ("qwen2", _like_llama),
    "qwen3": ("qwen3", _like_llama),
    "qwen3moe": ("qwen3_moe", _qwen3_with_experts),
    "gemma": ("gemma", _like_llama),
    "gemma2": ("gemma2", _gemma2),
    "gemma3": ("gemma3_text", _gemma3),
    "gpt2": ("gpt2", _gpt2),
}


def config_of(keys: Keys) -> Any:
    if keys.architecture not in _ARCHITECTURES:
        raise Error(
            f"{keys.path} has the architecture {keys.architecture!r:.60}; "
            f"accepted are {', '.join(_ARCHITECTURES)}"
        )
    model_type, own_fields = _ARCHITECTURES[keys.architecture]
    if (layers := keys.count("{}.block_count")) > len(keys):
        raise Error(f"{keys.path} lacks the tensors of its {layers} layers")
    return transformers.AutoConfig.for_model(
        model_type,
        vocab_size=keys.required("token_embd.weight", list)[0],
        num_hidden_layers=layers,
        max_position_embeddings=keys.count("{}.context_length"),
        tie_word_embeddings=keys.get("output.weight", list) is None,
        pad_token_id=None,
        bos_token_id=None,
        eos_token_id=None,
        **own_fields(keys),
    )
