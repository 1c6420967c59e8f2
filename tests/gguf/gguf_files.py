"""Small GGUF files of each architecture, with random blocks of every type.

They are the same at each run, so `expected.json` keeps what llama.cpp gives for them.
"""

import itertools

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from pumice.sweep._ggml_blocks import random_blocks

WIDTH, HEADS, SHARED_HEADS, HEAD_SIZE, INNER, EXPERTS = 256, 4, 2, 64, 512, 4
TYPES = ["Q4_K", "Q6_K", "Q5_0", "F16", "Q8_0", "Q4_0", "Q5_K", "BF16", "Q4_1", "Q5_1", "F32"]
PROMPT = "The pumice floats, and it's 2027 stones on the sea."
TEXTS = [
    PROMPT,
    "  two spaces\n\nand\tlines  \n",
    "1234567 2027's DON'T don't",
    "naïve 石 \N{ROCK}!!",
    "<|im_start|>the sea<|im_end|> the<think>",
    "unreachable",
]
WORDS = [" the", " pumice", " floats", " and", " stones", " sea", "The", "2027", "123", "'s", "'T"]
WORDS += ["  ", "\n\n", "!!", " 2", "27", "ones"]
CONTROLS = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]

# The architecture, how its text is split (None for SentencePiece), and keys of its own.
WINDOWS = {"attention.sliding_window": 4}
LINEAR = {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
YARN = LINEAR | {"rope.scaling.type": "yarn", "rope.scaling.original_context_length": 16}
CAPS = {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0}
ROUTING = {"expert_count": EXPERTS, "expert_used_count": 2, "expert_feed_forward_length": 256}
MODELS = {
    "llama2": ("llama", None, {}),
    "llama3": ("llama", "llama-bpe", {}),
    "smollm2": ("llama", "smollm", LINEAR),
    "smollm3": ("smollm3", "smaug-bpe", {}),
    "qwen2": ("qwen2", "qwen2", YARN),
    "qwen3": ("qwen3", "qwen2", {}),
    "qwen3moe": ("qwen3moe", "default", ROUTING),
    "gemma": ("gemma", None, {}),
    "gemma2": ("gemma2", None, WINDOWS | CAPS),
    "gemma3": ("gemma3", None, WINDOWS | LINEAR),
    "gpt2": ("gpt2", "gpt-2", {}),
}
# Enough to reach a layer of each kind.
LAYERS = {"smollm3": 4, "gemma3": 6, "gemma2": 2, "llama2": 2, "qwen3moe": 2}


def _byte_letters():
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = itertools.count(256)
    return [chr(byte if byte in shown else next(others)) for byte in range(256)]


def _add_tokenizer(writer, splitting, has_space_prefix):
    letters = _byte_letters()
    if splitting:
        words = ["".join(letters[byte] for byte in word.encode()) for word in WORDS]
    else:
        words = [word.replace(" ", "\N{LOWER ONE EIGHTH BLOCK}") for word in WORDS]
    starts = [*dict.fromkeys(word[:n] for word in words for n in range(2, len(word) + 1))]
    singles = [] if splitting else sorted({*"".join(words)})
    kinds = {
        gguf.TokenType.CONTROL: CONTROLS,
        gguf.TokenType.USER_DEFINED: ["<think>"],
        gguf.TokenType.BYTE: [] if splitting else [f"<0x{byte:02X}>" for byte in range(256)],
        # No merge leads to the last.
        gguf.TokenType.NORMAL: [*(letters if splitting else singles), *starts, "unreachable"],
    }
    tokens = [token for own in kinds.values() for token in own]
    writer.add_tokenizer_model("gpt2" if splitting else "llama")
    writer.add_token_list(tokens)
    writer.add_token_types([int(kind) for kind, own in kinds.items() for _ in own])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_chat_template(
        "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}<|im_start|>"
    )
    if splitting:
        writer.add_tokenizer_pre(splitting)
        writer.add_token_merges([f"{start[:-1]} {start[-1]}" for start in starts])
    else:
        writer.add_token_scores([-float(token * 7 % len(tokens)) for token in range(len(tokens))])
        writer.add_add_space_prefix(has_space_prefix)
    return len(tokens)


def _layer_shapes(architecture):
    queries, keys = HEADS * HEAD_SIZE, SHARED_HEADS * HEAD_SIZE
    shapes = {"attn_norm": [WIDTH], "ffn_norm": [WIDTH], "attn_output": [WIDTH, queries]}
    if architecture == "gpt2":
        shapes |= {"attn_qkv": [3 * WIDTH, WIDTH], "ffn_up": [INNER, WIDTH]}
        return shapes | {"ffn_down": [WIDTH, INNER]}
    shapes |= {"attn_q": [queries, WIDTH], "attn_k": [keys, WIDTH], "attn_v": [keys, WIDTH]}
    if architecture in ("qwen3", "qwen3moe", "gemma3"):
        shapes |= {"attn_q_norm": [HEAD_SIZE], "attn_k_norm": [HEAD_SIZE]}
    if architecture in ("gemma2", "gemma3"):
        shapes |= {"post_attention_norm": [WIDTH], "post_ffw_norm": [WIDTH]}
    if architecture == "qwen3moe":
        stacks = {f"ffn_{part}_exps": [EXPERTS, 256, WIDTH] for part in ("gate", "up", "down")}
        return shapes | stacks | {"ffn_gate_inp": [EXPERTS, WIDTH]}
    return shapes | {
        "ffn_gate": [INNER, WIDTH],
        "ffn_up": [INNER, WIDTH],
        "ffn_down": [WIDTH, INNER],
    }


def _shapes(name, vocabulary):
    architecture = MODELS[name][0]
    weights = {"token_embd": [vocabulary, WIDTH], "output_norm": [WIDTH]}
    if name in ("llama2", "qwen2", "qwen3moe"):
        weights["output"] = [vocabulary, WIDTH]
    for layer in range(LAYERS.get(name, 1)):
        weights |= {f"blk.{layer}.{part}": s for part, s in _layer_shapes(architecture).items()}
    with_bias = {
        "qwen2": ("attn_q", "attn_k", "attn_v"),
        "gpt2": ("norm", "qkv", "put", "up", "down"),
    }
    ends = with_bias.get(architecture, ())
    biases = {f"{part}.bias": shape[:1] for part, shape in weights.items() if part.endswith(ends)}
    if name == "llama3":
        weights["rope_freqs"] = [HEAD_SIZE // 2]
    if name == "gpt2":
        weights["position_embd"] = [64, WIDTH]
    return {f"{part}.weight": shape for part, shape in weights.items()} | biases


def write(path, name, widened=False, change=lambda keys, tensors: None):
    """`widened` gives the same weights in float32, with which llama.cpp rounds no activation."""
    architecture, splitting, own_keys = MODELS[name]
    keys = {
        "context_length": 64,
        "embedding_length": WIDTH,
        "block_count": LAYERS.get(name, 1),
        "feed_forward_length": INNER,
        "attention.head_count": HEADS,
        "attention.head_count_kv": HEADS if name == "gpt2" else SHARED_HEADS,
        "attention.layer_norm_epsilon"
        if name == "gpt2"
        else "attention.layer_norm_rms_epsilon": 1e-3,
        "rope.freq_base": 500.0,
        "architecture": architecture,
        **own_keys,
    }
    writer = gguf.GGUFWriter(path, architecture)
    vocabulary = _add_tokenizer(writer, splitting, has_space_prefix=name == "llama2")
    draw = np.random.RandomState(list(MODELS).index(name))
    types = itertools.islice(itertools.cycle(TYPES), list(MODELS).index(name), None)
    tensors, kind = {}, None
    for tensor, shape in _shapes(name, vocabulary).items():
        if len(shape) == 1:
            tensors[tensor] = draw.uniform(0.5, 1.5, shape).astype(np.float32), Type.F32
            continue
        if "_k." not in tensor and "_up" not in tensor:  # which share a type with their neighbours
            kind = Type[next(types)]
        if kind.name.startswith("Q"):
            tensors[tensor] = random_blocks(draw, shape, kind.name, WIDTH**-0.5), kind
        else:
            floats = draw.normal(0, WIDTH**-0.5, shape).astype(np.float32)
            tensors[tensor] = gguf.quantize(floats, kind), kind
    change(keys, tensors)

    writer.kv_data[0]["general.architecture"].value = architecture = keys.pop("architecture")
    adders = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    for key, value in keys.items():
        adders[type(value)](f"{architecture}.{key}", value)
    for tensor, (data, kind) in tensors.items():
        if widened:
            writer.add_tensor(tensor, gguf.dequantize(data, kind))
        else:
            writer.add_tensor(tensor, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
