"""Transcribes a window at a time, as transformers' `generate` does for Whisper."""

import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pumice._core import Error
from pumice.llm._checkpoint import Checkpoint
from pumice.llm._errors import failing_as
from pumice.llm._sampling import Sampler, likeliest
from pumice.speech._audio import Audio, log_mel, read_audio
from pumice.speech._timestamps import Timestamps
from pumice.speech._transcript import Segment, Transcript

TASKS = ("transcribe", "translate")


class SpeechModel:
    """Whisper and its tokenizer. `pumice.speech.load` makes one. Calls take turns."""

    device: str
    sampling_rate: int
    languages: dict[str, str]
    """The name of each that it knows, by its code."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        checkpoint.require_kind(["speech"], "pumice.speech")
        self._checkpoint, self._settings = checkpoint, checkpoint.settings
        settings = checkpoint.settings
        with failing_as(f"read the settings of {checkpoint.name}"):
            self.sampling_rate = int(settings["sampling_rate"])
            self._filters = np.array(settings["mel_filters"], np.float32)
            self._language_tokens: dict[str, int] = {
                text.strip("<|>"): token for text, token in (settings["lang_to_id"] or {}).items()
            }
            names = settings["language_names"]
            self.languages = {
                code: names.get(code, code) for code in self._language_tokens or ["en"]
            }
            self._end = int(np.min(settings["eos_token_id"]))
            first = settings["no_timestamps_token_id"] + 1
            self._timestamps = Timestamps(first, self._end, settings["max_initial_timestamp_index"])
        self._encode = checkpoint.load(method="encode")
        self._decode = self._encode.method("decode")
        self.device = self._decode.device
        self._lock = threading.Lock()

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes a new folder that `load` takes, on any machine and with no PyTorch."""
        self._checkpoint.save(folder)

    def transcribe(
        self,
        audio: Audio,
        *,
        language: str | None = None,
        task: str | None = None,
        timestamps: bool = False,
        prompt: str | None = None,
        temperature: float = 0.0,
        seed: int | None = None,
        most_seconds: float | None = None,
        on_progress: Callable[[float, float], None] | None = None,
    ) -> Transcript:
        """Gives what is said in `audio`.

        Args:
            audio: a file, by its path, its bytes or as an open one; or samples at `sampling_rate`.
            language: a code or an English name. Default: what the first 30 seconds sound like.
            task: "transcribe", which is the default, or "translate", into English.
            timestamps: whether to find segments and their times. Beyond 30 seconds it always does.
            prompt: text that might have come before, which guides spelling and style.
            temperature: 0 is greedy. `seed` makes the draws of any other repeatable.
            most_seconds: a longer file is refused.
            on_progress: is given the seconds that are done and those of all, before each window.

        Raises:
            Error: the audio cannot be read, or a setting is bad.
        """
        settings, sampler = self._settings, Sampler({"temperature": temperature}, seed)
        code = self._code_of(language or settings["language"])
        task_tokens = self._task_tokens(task or settings["task"])
        before = self._prompt_tokens(prompt)
        samples = read_audio(audio, self.sampling_rate, most_seconds)
        duration = len(samples) / self.sampling_rate
        hop, window = settings["hop_length"], settings["frames"]
        if len(samples) < window * hop:
            samples = np.pad(samples, (0, window * hop - len(samples)))
        features = log_mel(samples, self._filters, hop)
        timestamps = timestamps or features.shape[1] > window
        step, frame_seconds = settings["frames_per_timestamp"], hop / self.sampling_rate

        segments, done = [], 0
        while done < features.shape[1]:
            if on_progress:
                on_progress(min(done * frame_seconds, duration), duration)
            part = features[:, done : done + window]
            with self._lock:
                try:
                    self._encode(np.pad(part, [(0, 0), (0, window - part.shape[1])])[None])
                    code = code or self._detected_language()
                    start = [*before, settings["decoder_start_token_id"]]
                    start += (
                        [self._language_tokens[code], *task_tokens] if self._language_tokens else []
                    )
                    start += [] if timestamps else [settings["no_timestamps_token_id"]]
                    said = self._generate(start, sampler, timestamps)
                except BaseException:
                    self._decode.reset()  # It may hold NaN, which no mask hides.
                    raise
            found, reach = self._timestamps.split(said, part.shape[1] / step)
            for *times, tokens in found:
                begin, end = (
                    round(min((done + t * step) * frame_seconds, duration), 3) for t in times
                )
                segments.append(Segment(begin, end, self._text_of(tokens).strip(), tokens))
            done += round(reach * step)
        text = self._text_of([token for segment in segments for token in segment.tokens])
        assert code
        return Transcript(text.strip(), code, duration, [own for own in segments if own.text])

    def _code_of(self, language: str | None) -> str | None:
        if not language:
            return None if self._language_tokens else "en"
        for code, name in self.languages.items():
            if language.lower().strip("<|>") in (code, name):
                return code
        codes = ", ".join(sorted(self.languages))
        raise Error(f"the language must be one of {codes}; it got {language!r:.40}")

    def _task_tokens(self, task: str | None) -> list[int]:
        known = self._settings["task_to_id"] or {}
        if (task := task or TASKS[0]) not in (known or TASKS[:1]):
            tasks = " or ".join(known or TASKS[:1])
            raise Error(f"the task must be {tasks} for this model; it got {task!r:.40}")
        return [known[task]] if known else []

    def _prompt_tokens(self, prompt: str | None) -> list[int]:
        """Its end, which leaves half of the context for the text."""
        if not prompt or not prompt.strip():
            return []
        most, tokenizer = self._checkpoint.context_length // 2 - 1, self._checkpoint.tokenizer
        with failing_as("tokenize the prompt"):
            tokens = tokenizer.encode(f" {prompt.strip()[-64 * most :]}", add_special_tokens=False)
            mark = self._settings["prev_sot_token_id"] or tokenizer.backend.token_to_id(
                "<|startofprev|>"
            )
        if max(tokens) >= self._end:
            raise Error("the prompt spells out one of the model's special tokens; remove that")
        return [mark, *tokens[-most:]]

    def _logits(self, tokens: list[int], position: int) -> NDArray[np.float32]:
        positions = np.arange(position, position + len(tokens), dtype=np.int64)
        logits: NDArray[np.float32] = self._decode(np.array([tokens], np.int64), positions)[0, 0]
        likeliest(logits)  # What is suppressed could hide an overflow.
        return logits

    def _detected_language(self) -> str:
        logits = self._logits([self._settings["decoder_start_token_id"]], 0)
        return max(self._language_tokens, key=lambda code: logits[self._language_tokens[code]])

    def _generate(self, start: list[int], sampler: Sampler, timestamps: bool) -> list[int]:
        said: list[int] = []
        never, not_first = (
            self._known(self._settings[key]) for key in ("suppress_tokens", "begin_suppress_tokens")
        )
        while (length := len(start) + len(said)) < self._checkpoint.context_length:
            logits = self._logits(said[-1:], length - 1) if said else self._logits(start, 0)
            logits[never] = -np.inf
            if not said:
                logits[not_first] = -np.inf
            if timestamps:
                self._timestamps.constrain(logits, said)
            if (token := sampler(logits)) == self._end:
                break
            said.append(token)
        return said

    def _known(self, tokens: Any) -> NDArray[np.intp]:
        return np.array([t for t in tokens or () if t < self._checkpoint.vocabulary], np.intp)

    def _text_of(self, tokens: list[int]) -> str:
        return self._checkpoint.tokenizer.decode([token for token in tokens if token < self._end])
