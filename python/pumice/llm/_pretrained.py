"""A model as transformers saves it: in a folder, or under a name on Hugging Face."""

import json
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from pumice._core import Error
from pumice.llm._errors import failing_as
from pumice.llm._settings import honoured_settings

_CLASSES = {
    "decoder": transformers.AutoModelForCausalLM,
    "encoder_decoder": transformers.AutoModelForSeq2SeqLM,
    "speech": transformers.AutoModelForSpeechSeq2Seq,
}
# What transcribing reads of the settings for generating.
_FOR_SPEECH = (
    "begin_suppress_tokens", "decoder_start_token_id", "eos_token_id", "lang_to_id", "language",
    "max_initial_timestamp_index", "no_timestamps_token_id", "prev_sot_token_id",
    "suppress_tokens", "task", "task_to_id",
)  # fmt: skip


def _read_generation_config(name: str) -> tuple[Any, str]:
    """What `from_pretrained` would give the model, and the file that it is from."""
    read = transformers.GenerationConfig.from_pretrained
    try:
        return read(name), "generation_config.json"
    except OSError as error:
        if isinstance(error.__context__, json.JSONDecodeError | UnicodeDecodeError):
            raise
    return read(name, "config.json", _from_model_config=True), "config.json"


class PretrainedModel:
    def __init__(self, name: str) -> None:
        self.name = name
        self.config = self._open(transformers.AutoConfig)
        self.kind = self._find_kind()
        self.tokenizer = self._open(transformers.AutoTokenizer)
        # Without its files, transformers makes up a tokenizer of special tokens alone.
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids) + 1:
            raise Error(f"{name} has no tokenizer; save one into the same folder")

    def _open(self, kind: Any, **settings: Any) -> Any:
        return kind.from_pretrained(self.name, trust_remote_code=False, **settings)

    def _find_kind(self) -> str:
        config, family = self.config, self.config.model_type
        if transformers.utils.cached_file(
            self.name, "modules.json", _raise_exceptions_for_missing_entries=False
        ):
            return "embedding"
        if config.is_encoder_decoder:
            if hasattr(config, "num_mel_bins") and hasattr(config, "max_target_positions"):
                return "speech"
            if family in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES:
                return "encoder_decoder"
            raise Error(
                f"{self.name} has an encoder of the type {family}; accepted are those that read "
                "text, and Whisper's"
            )
        looks_both_ways = family in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        return (
            "embedding"
            if looks_both_ways and not getattr(config, "is_decoder", False)
            else "decoder"
        )

    def settings(self) -> dict[str, Any]:
        config, file = _read_generation_config(self.name)
        if self.kind == "speech":
            return self._speech_settings(config, file)
        has_encoder = self.kind == "encoder_decoder"
        return honoured_settings(config, f"{file} of {self.name}", self.tokenizer, has_encoder)

    def _speech_settings(self, config: Any, file: str) -> dict[str, Any]:
        from transformers.models.whisper.tokenization_whisper import LANGUAGES

        settings = {key: getattr(config, key, None) for key in _FOR_SPEECH}
        if settings["no_timestamps_token_id"] is None:
            raise Error(
                f"{file} of {self.name} lacks no_timestamps_token_id; copy generation_config.json "
                "from the Whisper model that it was made from"
            )
        extractor = self._open(transformers.AutoFeatureExtractor)
        return settings | {
            "language_names": LANGUAGES,
            "sampling_rate": extractor.sampling_rate,
            "hop_length": extractor.hop_length,
            "frames": extractor.nb_max_frames,
            "frames_per_timestamp": extractor.nb_max_frames // self.config.max_source_positions,
            "mel_filters": extractor.mel_filters.T.tolist(),
        }

    def module(self, dtype: str) -> Any:
        with failing_as(f"read the weights of {self.name}"):
            model, report = self._open(_CLASSES[self.kind], dtype=dtype, output_loading_info=True)
        if missing := sorted(report["missing_keys"]):  # They would be filled at random.
            raise Error(f"{self.name} lacks weights that a language model needs: {missing[0]}")
        return model
