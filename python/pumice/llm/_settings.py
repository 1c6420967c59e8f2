"""Sorts a model's own settings for generating into those that are honoured, and those refused."""

from typing import Any

from pumice._core import Error

_FOR_LOGITS = {
    "bad_words_ids", "begin_suppress_tokens", "encoder_no_repeat_ngram_size",
    "encoder_repetition_penalty", "exponential_decay_length_penalty", "forced_bos_token_id",
    "forced_eos_token_id", "min_length", "min_new_tokens", "no_repeat_ngram_size",
    "repetition_penalty", "sequence_bias", "suppress_tokens", "watermarking_config",
}  # fmt: skip
# These apply only to a sample.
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


def honoured_settings(
    config: Any, origin: str, tokenizer: Any, has_encoder: bool = False
) -> dict[str, Any]:
    """Any that transformers knows and the lists above do not is refused, so a new one is too."""
    defaults, saved = config._get_default_generation_params(), config.to_dict()
    values = {
        key: saved[key]
        for key in vars(type(config)())
        if not key.startswith("_")
        and (value := getattr(config, key)) is not None
        and value is not False
        and value not in ([], *_OFF.get(key, ()))
        and (value != defaults.get(key) or key == "top_k")
    }
    # Most models for translation and summaries suggest beams, and serve well without.
    suggested = {"num_beams"} if has_encoder else set()
    if refused := sorted(values.keys() - _ACCEPTED - suggested):
        listed = ", ".join(f"{key}={values[key]!r}" for key in refused)
        raise Error(
            f"{origin} sets {listed}, which pumice.llm cannot honour; "
            "to generate without that, remove it from a copy of the model's folder"
        )
    settings = {key: values[key] for key in values.keys() - _OVERRIDDEN - _WITHOUT_EFFECT}
    if "watermarking_config" in settings:
        settings["watermarking_config"] = config.watermarking_config.to_dict()
    ends = values.get("eos_token_id", tokenizer.eos_token_id)
    settings["eos_token_id"] = sorted({*(ends if isinstance(ends, list) else [ends])} - {None})
    if has_encoder:
        settings["first_token"] = values.get("decoder_start_token_id", values.get("bos_token_id"))
        if not isinstance(settings["first_token"], int):
            raise Error(f"{origin} does not say which one token begins a reply")
    return settings
