"""A model as transformers saves it: in a folder, or under a name on Hugging Face."""

import json
import os
import re
from pathlib import Path
from typing import Any

import transformers

from pumice import _files
from pumice._core import Error
from pumice.llm._errors import failing_as
from pumice.llm._settings import Settings, read_generation_config


class PretrainedModel:
    def __init__(self, name: str) -> None:
        self.name = name
        self.revision = self.current_revision()
        self.config = self._open(transformers.AutoConfig)
        if self.config.is_encoder_decoder:
            raise Error(f"{name} has an encoder; accepted are decoder-only language models")
        self.tokenizer = self._open(transformers.AutoTokenizer)
        # Without its files, transformers makes up a tokenizer of special tokens alone.
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):
            raise Error(f"{name} has no tokenizer; save one into the same folder")

    def _open(self, kind: Any, **settings: Any) -> Any:
        return kind.from_pretrained(self.name, trust_remote_code=False, **settings)

    def settings(self) -> Settings:
        config, file = read_generation_config(self.name)
        vocabulary = self.config.get_text_config().vocab_size
        return Settings(config, f"{file} of {self.name}", self.tokenizer, vocabulary)

    def export(self, path: Path, dtype: str, context_length: int) -> None:
        from pumice.llm import _export

        with failing_as(f"read the weights of {self.name}"):
            model, report = self._open(
                transformers.AutoModelForCausalLM, dtype=dtype, output_loading_info=True
            )
        if missing := sorted(report["missing_keys"]):  # They would be filled at random.
            raise Error(f"{self.name} lacks weights that a language model needs: {missing[0]}")
        _export.export(model, path, context_length, is_cached=True)

    def current_revision(self) -> object:
        """Something that changes whenever the weights or the configuration do."""
        if not os.path.isdir(self.name):
            # The path names the commit.
            return transformers.utils.cached_file(self.name, "config.json")
        folder = Path(self.name)
        patterns = ("config.json", "adapter_config.json", "*.safetensors", "*.bin", "*.index.json")
        files = {file for pattern in patterns for file in folder.glob(pattern)}
        if chosen := json.loads((folder / "config.json").read_bytes()).get("transformers_weights"):
            files.add(folder / chosen)
        for index in [f for f in files if re.search(r"\.(safetensors|bin)\.index\.json$", f.name)]:
            shards = json.loads(index.read_bytes())["weight_map"].values()
            files |= {place / shard for shard in shards for place in (folder, index.parent)}
        return [(file, *_files.revision_of(file)) for file in sorted(files) if file.is_file()]
