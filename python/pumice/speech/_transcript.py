"""What was said and when, and the files that hold that."""

import html
import json
from typing import NamedTuple

from pumice._core import Error

FORMATS = ("text", "json", "srt", "vtt")


class Segment(NamedTuple):
    start: float
    """In seconds."""
    end: float
    text: str
    tokens: list[int]


def _clock(seconds: float, mark: str) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    whole, part = divmod(milliseconds, 1000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{whole:02}{mark}{part:03}"


class Transcript(NamedTuple):
    text: str
    language: str
    """A code, such as "en"."""
    duration: float
    """Of the audio, in seconds."""
    segments: list[Segment]
    """Without timestamps, the whole is one."""

    def format(self, name: str) -> str:
        """As "text", "json", "srt" or "vtt"."""
        if name not in FORMATS:
            raise Error(f"the format must be one of {', '.join(FORMATS)}; it got {name!r}")
        if name == "text":
            return f"{self.text}\n"
        if name == "json":
            segments = [segment._asdict() for segment in self.segments]
            document = {"format_version": 1, **self._asdict(), "segments": segments}
            return json.dumps(document, ensure_ascii=False) + "\n"
        mark, cues = "," if name == "srt" else ".", []
        for number, (start, end, text, _) in enumerate(self.segments, 1):
            # A blank line would end the cue, and an arrow begin another.
            line = " ".join(text.split())
            line = html.escape(line, quote=False) if name == "vtt" else line.replace("-->", "- ->")
            cues.append(f"{number}\n{_clock(start, mark)} --> {_clock(end, mark)}\n{line}\n\n")
        return ("WEBVTT\n\n" if name == "vtt" else "") + "".join(cues)
