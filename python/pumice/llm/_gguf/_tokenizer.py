"""The tokenizer that gives the ids that llama.cpp does.

transformers' own reader does not look at how a file says that text is split, nor at whether it
begins with a token of its own.
"""

from typing import Any

import gguf
import tokenizers
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from pumice._core import Error
from pumice.llm._gguf._reader import Keys

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"


def _words_with(number: str) -> str:
    return (
        rf"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{number}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3")
# For each name that a file may give, the patterns that split text, one after the other.
_SPLITS = {
    "default": [r"[\p{P}$+<=>^~|]+", _GPT2_WORDS, r"\p{N}+", "[0-9]{3}"],
    "gpt-2": [_GPT2_WORDS],
    "smollm": [r"\p{N}", _GPT2_WORDS],
    **{name: [_words_with(r"\p{N}")] for name in ("qwen2", "deepseek-r1-qwen")},
    **{name: [_words_with(r"\p{N}{1,3}")] for name in (*_LLAMA3, "smaug-bpe")},
}
# Files often name only one of the tokens that end a text or a turn.
_ENDS = {
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>"),
    *("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>"),
}


def _of_bytes(keys: Keys, ids: dict[str, int], splitting: str) -> Any:
    if splitting not in _SPLITS:
        raise Error(
            f"{keys.path} splits text as {splitting!r:.60}; accepted are {', '.join(_SPLITS)}"
        )
    pairs = [tuple(merge.split(" ", 1)) for merge in keys.get("tokenizer.ggml.merges", list, [])]
    merges = [pair for pair in pairs if all(part in ids for part in (*pair, "".join(pair)))]
    tokenizer = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=splitting in _LLAMA3))
    splits = [
        pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
        for pattern in _SPLITS[splitting]
    ]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _of_pieces(keys: Keys, ids: dict[str, int]) -> Any:
    """SentencePiece joins the two neighbours that make the piece with the highest score."""
    scores = keys.get("tokenizer.ggml.scores", list)
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(ids, key=lambda piece: -scores[ids[piece]] if scores else 0)
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    tokenizer = tokenizers.Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    writing = [normalizers.Replace(" ", _SPACE)]
    reading = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if keys.get("tokenizer.ggml.add_space_prefix", bool, True):
        writing.insert(0, normalizers.Prepend(_SPACE))
        reading.append(decoders.Strip(" ", 1, 0))
    tokenizer.normalizer = normalizers.Sequence(writing)
    tokenizer.decoder = decoders.Sequence(reading)
    return tokenizer


def _named_token(keys: Keys, name: str, default: int | None = None) -> int | None:
    token: int | None = keys.get(f"tokenizer.ggml.{name}_token_id", int, default)
    count = len(keys.required("tokenizer.ggml.tokens", list))
    if token is not None and not 0 <= token < count:
        raise Error(f"{keys.path} has {token} as its {name} token, but only {count} tokens")
    return token


def end_tokens_of(keys: Keys) -> list[int] | None:
    texts = keys.required("tokenizer.ggml.tokens", list)
    named = {_named_token(keys, name) for name in ("eos", "eot", "eom")}
    return [i for i, text in enumerate(texts) if i in named or text in _ENDS] or None


def tokenizer_of(keys: Keys) -> Any:
    texts = keys.required("tokenizer.ggml.tokens", list)
    ids = {text: token for token, text in enumerate(texts)}
    kind = keys.required("tokenizer.ggml.model", str)
    if kind not in ("gpt2", "llama"):
        raise Error(f"{keys.path} has the tokenizer {kind!r:.60}; accepted are gpt2 and llama")
    has_pieces = kind == "llama"
    splitting = keys.get("tokenizer.ggml.pre", str) or "default"
    tokenizer = _of_pieces(keys, ids) if has_pieces else _of_bytes(keys, ids, splitting)

    ends = set(end_tokens_of(keys) or ())
    kinds = keys.get("tokenizer.ggml.token_type", list, [gguf.TokenType.NORMAL] * len(texts))
    controls = (gguf.TokenType.CONTROL, gguf.TokenType.UNKNOWN)
    tokenizer.add_tokens(
        [
            tokenizers.AddedToken(text, special=own in controls or token in ends, normalized=False)
            for token, (text, own) in enumerate(zip(texts, kinds, strict=True))
            if text and (own in (*controls, gguf.TokenType.USER_DEFINED) or token in ends)
        ]
    )
    first = _named_token(keys, "bos", 1 if has_pieces else None)
    last = _named_token(keys, "eos", 2 if has_pieces else None)
    begins = keys.get("tokenizer.ggml.add_bos_token", bool, has_pieces or splitting in _LLAMA3)
    if begins and first is not None:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="first $A",
            special_tokens=[{"id": "first", "ids": [first], "tokens": [texts[first]]}],
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token=None if first is None else texts[first],
        eos_token=None if last is None else texts[last],
        chat_template=keys.get("tokenizer.chat_template", str),
    )
