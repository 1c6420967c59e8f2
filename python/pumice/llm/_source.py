"""Where a model is, and whether it has changed. This needs no PyTorch, and no network."""

import json
import os
import re
from importlib.util import find_spec
from pathlib import Path

from pumice import _files
from pumice._code import digest_of
from pumice._core import Error
from pumice.llm._folder import MANIFEST

# The second line is sentence-transformers'.
_WEIGHTS = (
    "config.json", "adapter_config.json", "*.safetensors", "*.bin", "*.index.json",
    "modules.json", "*sentence_*.json", "[0-9]_*/*",
)  # fmt: skip
_TEXTS = (
    "*config.json", "*token*", "*template*", "*template*/*", "*vocab*", "merges.txt", "*.model",
    "*.spm", "normalizer.json", "tekken.json", "*.codes",
)  # fmt: skip


def locate(model: str | os.PathLike[str]) -> str:
    """The real path of a folder or a GGUF file, or else a name on Hugging Face."""
    name = os.path.expanduser(model)
    if os.path.isfile(name):
        with open(name, "rb") as file:
            if file.read(4) != b"GGUF":
                raise Error(
                    f"{model} is a file, and no GGUF file; "
                    "accepted are those, a model's folder or a Hugging Face name"
                )
    elif os.path.isdir(name):
        if not any(Path(name, own).exists() for own in ("config.json", "modules.json", MANIFEST)):
            remedy = "`save_pretrained` writes such a folder"
            if files := sorted(Path(name).glob("*.gguf")):
                remedy = f"name one of its files, such as {files[0].name}"
            raise Error(f"{model} has no config.json or {MANIFEST}; {remedy}")
    elif name.lower().endswith(".gguf"):
        raise Error(f"there is no file {model}")
    elif re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
        return name
    else:
        raise Error(f"there is no folder {model}")
    return os.path.realpath(name)


def _digest_of_files(files: set[Path]) -> str:
    return digest_of(
        [(file, *_files.revision_of(file)) for file in sorted(files) if file.is_file()]
    )


def _matching(folder: Path, patterns: tuple[str, ...]) -> set[Path]:
    return {file for pattern in patterns for file in folder.glob(pattern)}


def revision_of_weights(name: str) -> str | None:
    """Changes whenever they or the configuration do. None for a name that has no copy here."""
    if os.path.isfile(name):
        return _digest_of_files({Path(name)})
    if not os.path.isdir(name):
        return _commit_of(name)
    folder = Path(name)
    files = _matching(folder, _WEIGHTS)
    config = (
        json.loads((folder / "config.json").read_bytes()) if folder / "config.json" in files else {}
    )
    if chosen := config.get("transformers_weights"):
        files.add(folder / chosen)
    for index in [f for f in files if re.search(r"\.(safetensors|bin)\.index\.json$", f.name)]:
        shards = json.loads(index.read_bytes())["weight_map"].values()
        files |= {place / shard for shard in shards for place in (folder, index.parent)}
    return _digest_of_files(files)


def revision_of_texts(name: str) -> str:
    """Of the tokenizer and the settings, where those can change without the weights."""
    return _digest_of_files(_matching(Path(name), _TEXTS) if os.path.isdir(name) else set())


def _commit_of(name: str) -> str | None:
    """From the hub's documented layout. Importing its own lookup takes a sixth of a start."""
    if not find_spec("huggingface_hub"):
        return None
    from huggingface_hub.constants import HF_HUB_CACHE

    main = Path(HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "refs", "main")
    return main.read_text() if main.is_file() else None
