"""A model's own settings for generating, which are honoured as `generate` does, or refused."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pumice._core import Error
from pumice.llm._errors import failing_as
from pumice.llm._sampling import Sampler, likeliest

# transformers' own logits processors apply these.
_FOR_LOGITS = {
    "bad_words_ids", "begin_suppress_tokens", "encoder_no_repeat_ngram_size",
    "encoder_repetition_penalty", "exponential_decay_length_penalty", "forced_bos_token_id",
    "forced_eos_token_id", "min_length", "min_new_tokens", "no_repeat_ngram_size",
    "repetition_penalty", "sequence_bias", "suppress_tokens", "watermarking_config",
}  # fmt: skip
# These too, but only to a sample.
_FOR_SAMPLES = {"epsilon_cutoff", "eta_cutoff", "min_p", "top_h", "typical_p"}
_READ_HERE = {"eos_token_id", "max_time", "stop_strings", "top_k", "top_p"}
# The arguments of `stream` always stand in for these.
_OVERRIDDEN = {"do_sample", "max_length", "max_new_tokens", "temperature"}
# These change the speed, the form of the result, or a kind of search that is itself refused.
_WITHOUT_EFFECT = {
    "assistant_confidence_threshold", "assistant_lookbehind", "bos_token_id", "cache_config",
    "compile_config", "decoder_start_token_id", "disable_compile", "diversity_penalty",
    "early_stopping", "length_penalty", "low_memory", "max_cache_len", "max_matching_ngram_size",
    "num_assistant_tokens", "num_assistant_tokens_schedule", "output_attentions",
    "output_hidden_states", "output_logits", "output_scores", "pad_token_id", "prefill_chunk_size",
    "prompt_lookup_num_tokens", "remove_invalid_values", "renormalize_logits",
    "return_dict_in_generate", "target_lookbehind", "transformers_version", "use_cache",
}  # fmt: skip
_ACCEPTED = _FOR_LOGITS | _FOR_SAMPLES | _READ_HERE | _OVERRIDDEN | _WITHOUT_EFFECT
# Values that switch a setting off, besides None, False and transformers' defaults.
_OFF = {
    "cache_implementation": (
        "dynamic", "dynamic_full", "hybrid", "hybrid_chunked", "offloaded", "offloaded_hybrid",
        "offloaded_hybrid_chunked", "offloaded_static", "sliding_window", "static",
    ),
    "guidance_scale": (1,),
    "penalty_alpha": (0,),
}  # fmt: skip


def read_generation_config(name: str) -> tuple[Any, str]:
    """What `from_pretrained` would give the model, and the file that it is from."""
    from transformers import GenerationConfig

    try:
        return GenerationConfig.from_pretrained(name), "generation_config.json"
    except OSError as error:
        if isinstance(error.__context__, json.JSONDecodeError | UnicodeDecodeError):
            raise
    older = GenerationConfig.from_pretrained(name, "config.json", _from_model_config=True)
    return older, "config.json"


class Settings:
    """Any that transformers knows and the lists above do not is refused, so a new one is too."""

    def __init__(self, config: Any, origin: str, tokenizer: Any, vocabulary: int) -> None:
        defaults = config._get_default_generation_params()
        self._values = {
            key: value
            for key in vars(type(config)())
            if not key.startswith("_")
            and (value := getattr(config, key)) is not None
            and value is not False
            and value not in ([], *_OFF.get(key, ()))
            and (value != defaults.get(key) or key == "top_k")
        }
        if refused := sorted(self._values.keys() - _ACCEPTED):
            listed = ", ".join(f"{key}={self._values[key]!r}" for key in refused)
            raise Error(
                f"{origin} sets {listed}, which pumice.llm cannot honour; "
                "to generate without that, remove it from a copy of the model's folder"
            )
        ends = self._values.get("eos_token_id", tokenizer.eos_token_id)
        self.end_tokens: set[int] = {*(ends if isinstance(ends, list) else [ends])} - {None}
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._action = f"apply the settings in {origin}"

    def chooser(self, prompt: Sequence[int], max_new_tokens: int, sampler: Sampler) -> "Chooser":
        with failing_as(self._action):
            sampler = sampler.with_defaults(self._values.get("top_k"), self._values.get("top_p"))
            settings = {key: self._values[key] for key in self._values.keys() & _FOR_LOGITS}
            filters = {key: self._values[key] for key in self._values.keys() & _FOR_SAMPLES}
            # These come after the temperature, top-k and top-p, so transformers applies them all.
            if sampler.temperature > 0 and (filters or "watermarking_config" in settings):
                settings |= filters | {
                    "do_sample": True,
                    "temperature": float(sampler.temperature),
                    "top_k": int(sampler.top_k or 0),
                    "top_p": sampler.top_p,
                }
                sampler = sampler.unfiltered()
            processors = None
            if settings and max_new_tokens > 0:
                processors = self._processors(prompt, max_new_tokens=max_new_tokens, **settings)
            return Chooser(prompt, sampler, processors, self._stop_strings, self._action)

    @property
    def max_time(self) -> float | None:
        return self._values.get("max_time")

    @functools.cached_property
    def _stop_strings(self) -> Any:
        from transformers import StopStringCriteria

        strings = self._values.get("stop_strings")
        return StopStringCriteria(self._tokenizer, strings) if strings else None

    def _processors(self, prompt: Sequence[int], **settings: Any) -> Any:
        """`generate` prepares them, in its own order, and hands them over instead of a text."""
        import torch
        import transformers

        def hand_over(*_: Any, logits_processor: Any, **__: Any) -> Any:
            return logits_processor

        model = _weightless_type()(transformers.PreTrainedConfig(vocab_size=self._vocabulary))
        if "min_new_tokens" in settings:  # It takes precedence, which transformers would warn of.
            settings.pop("min_length", None)
        config = transformers.GenerationConfig(
            eos_token_id=sorted(self.end_tokens) or None, use_cache=False, **settings
        )
        return model.generate(torch.tensor([prompt]), config, custom_generate=hand_over)


@functools.cache
def _weightless_type() -> Any:
    import torch
    import transformers

    class Weightless(transformers.PreTrainedModel, transformers.GenerationMixin):  # type: ignore[misc]
        device = torch.device("cpu")

    return Weightless


class Chooser:
    """Picks the tokens of one text. With no settings to apply, it is the sampler alone."""

    def __init__(
        self, prompt: Sequence[int], sampler: Sampler, processors: Any, stop: Any, action: str
    ) -> None:
        self._tokens = list(prompt)
        self._sampler, self._processors, self._stop, self._action = (
            sampler,
            processors,
            stop,
            action,
        )

    def __call__(self, logits: NDArray[np.float32]) -> int:
        self._tokens.append(self._sampler(self._processed(logits) if self._processors else logits))
        return self._tokens[-1]

    def is_at_stop_string(self) -> bool:
        return self._stop is not None and bool(self._stop(self._history(), None))

    def _processed(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        import torch

        likeliest(logits)  # A processor could hide an overflow.
        with failing_as(self._action):
            scores = self._processors(self._history(), torch.tensor(logits)[None])[0]
            if not scores.max().isfinite():
                raise ValueError("they leave no token to choose")
        result: NDArray[np.float32] = scores.numpy()
        return result

    def _history(self) -> Any:
        import torch

        return torch.from_numpy(np.array([self._tokens], np.int64))
