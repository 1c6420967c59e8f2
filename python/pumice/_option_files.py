"""The files that a model's options name, so that a copy needs neither them nor their paths."""

import os
import tempfile
from pathlib import Path

from pumice import _files

Options = dict[str, list[str]]


class OptionFiles:
    def __init__(self, contents: dict[str, bytes]) -> None:
        self.contents = contents
        self._folders: list[tempfile.TemporaryDirectory[str]] = []

    @classmethod
    def named_by(cls, options: Options) -> "OptionFiles":
        texts = {name: text for name in ("target", "tuning") for text in options.get(name, [])}
        # A built-in target, which is a bare word, goes before a file of that name.
        paths = {name: Path(text) for name, text in texts.items() if set("./\\") & set(text)}
        return cls({name: path.read_bytes() for name, path in paths.items() if path.is_file()})

    def without_folders(self, options: Options) -> Options:
        return options | {name: [Path(options[name][0]).name] for name in self.contents}

    def restored(self, options: Options) -> Options:
        """`options`, naming copies that last as long as this does."""
        restored = self.without_folders(options)
        for name, contents in self.contents.items():
            self._folders.append(tempfile.TemporaryDirectory(prefix="pumice-"))
            restored[name] = [os.path.join(self._folders[-1].name, restored[name][0])]
            with _files.writing(restored[name][0], is_cached=True) as file:
                file.write(contents)
        return restored
