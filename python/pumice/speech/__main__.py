"""Transcribes audio with Whisper. The text goes to standard output, and notes to error."""

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from pumice import _files
from pumice._command import note
from pumice._core import DeviceError, Error
from pumice.llm import _command_line
from pumice.speech._transcript import FORMATS
from pumice.speech._whisper import TASKS, SpeechModel


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m pumice.speech", description=__doc__)
    add = parser.add_argument
    add("model", help="A Hugging Face name, or a folder from save_pretrained or --save")
    add("audio", nargs="*", help="Files with sound, or - for standard input")
    add("--format", choices=FORMATS, default=FORMATS[0], help="Default: %(default)s")
    add(
        "-o",
        "--output",
        metavar="FOLDER",
        type=Path,
        help="Write a file here for each, named after it",
    )
    add("--language", help="A code such as en, or a name. Default: it is detected")
    add("--task", choices=TASKS, help="translate gives English")
    add(
        "--timestamps",
        action="store_true",
        help="Give text a line for each segment, with its times",
    )
    add("--prompt", metavar="TEXT", help="What might have come before, to guide spelling and style")
    add("--temperature", type=float, default=0.0, help="Default: 0, which is greedy")
    _command_line.add_model_options(parser, slots=None)
    return parser


def _outputs(given: argparse.Namespace) -> list[Path | None]:
    if not given.output:
        if len(given.audio) > 1 and given.format in ("srt", "vtt"):
            raise Error("the subtitles of several files need a folder; give --output")
        return [None] * len(given.audio)
    suffix = "txt" if given.format == "text" else given.format
    paths = [
        given.output / f"{'input' if name == '-' else Path(name).stem}.{suffix}"
        for name in given.audio
    ]
    taken = {Path(name).resolve() for name in given.audio}
    for path in paths:
        if path.resolve() in taken:
            raise Error(f"{path} is an input, or the output for another; rename one of the files")
        taken.add(path.resolve())
    given.output.mkdir(parents=True, exist_ok=True)
    return [*paths]


def _transcribe(model: SpeechModel, name: str, given: argparse.Namespace) -> str:
    def show(done: float, duration: float) -> None:
        if done and sys.stderr.isatty():
            print(f"pumice: {done:.0f} of {duration:.0f} s", end="\r", file=sys.stderr, flush=True)

    start = time.perf_counter()
    transcript = model.transcribe(
        sys.stdin.buffer.read() if name == "-" else name,
        language=given.language,
        task=given.task,
        timestamps=given.timestamps or given.format != "text",
        prompt=given.prompt,
        temperature=given.temperature,
        seed=None if given.seed is None else int(given.seed),
        on_progress=show,
    )
    note(
        f"{name}: {transcript.duration:.1f} s of {model.languages[transcript.language].title()} in "
        f"{time.perf_counter() - start:.1f} s, on {model.device}"
    )
    if given.timestamps and given.format == "text":
        return "".join(f"[{s.start:.2f} - {s.end:.2f}] {s.text}\n" for s in transcript.segments)
    return transcript.format(given.format)


def _work(given: argparse.Namespace) -> int:
    if bool(given.save) == bool(given.audio):
        raise Error("give either audio files or --save")
    if missing := [name for name in given.audio if name != "-" and not Path(name).exists()]:
        raise Error(f"there is no file {missing[0]}")
    outputs = _outputs(given)
    checkpoint = _command_line.checkpoint_of(given.model, given)
    if given.save:
        checkpoint.save(given.save)
        return 0
    model, status = SpeechModel(checkpoint), 0
    for name, output in zip(given.audio, outputs, strict=True):
        try:
            text = _transcribe(model, name, given)
        except DeviceError:
            raise
        except Error as error:  # The other files are still done.
            note(f"error: {error}")
            status = 2
            continue
        if output:
            with _files.writing(output) as file:
                file.write(text.encode())
        else:
            print(text, end="", flush=True)
    return status


def main(arguments: Sequence[str] | None = None) -> int:
    given = _parser().parse_intermixed_args(arguments)
    return _command_line.run(lambda: _work(given))


if __name__ == "__main__":
    sys.exit(main())
