"""Tokens to text as they come, holding back what may yet turn out otherwise."""

from collections.abc import Sequence

from pumice.llm._tokenizer import Tokenizer


class TextDecoder:
    """A token's text depends on those before it, and a character can span several."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._before = list(before)
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self.rest()
        if not text or text.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        self._before, self._pending = self._pending, []
        return text

    def rest(self) -> str:
        decode = self._tokenizer.decode
        return decode(self._before + self._pending)[len(decode(self._before)) :]


class Cutter:
    """Passes text on up to the first of some strings."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self.held = ""
        """What may begin one of them. Once one is found, all from there on."""
        self.is_found = False

    def add(self, piece: str) -> str:
        text = self.held + piece
        if self.is_found:
            self.held = text
            return ""
        starts = [at for string in self._strings if (at := text.find(string)) >= 0]
        self.is_found = bool(starts)
        starts = starts or [
            at
            for string in self._strings
            for at in range(max(len(text) - len(string) + 1, 0), len(text))
            if string.startswith(text[at:])
        ]
        end = min(starts, default=len(text))
        self.held = text[end:]
        return text[:end]


def last_token_completes(
    strings: Sequence[str], tokens: Sequence[int], tokenizer: Tokenizer
) -> bool:
    """As for transformers' `stop_strings`, which may begin in the prompt or be special tokens."""
    recent = tokens[-max(len(string.encode()) for string in strings) - 1 :]
    text = tokenizer.decode(recent, skip_special_tokens=False)
    before = tokenizer.decode(recent[:-1], skip_special_tokens=False).rstrip(
        "\N{REPLACEMENT CHARACTER}"
    )
    return any(string in text[max(len(before) - len(string) + 1, 0) :] for string in strings)
