"""Audio files to samples, and samples to the features that Whisper reads."""

import contextlib
import io
import itertools
import os
from collections.abc import Generator, Iterator
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from pumice._core import Error
from pumice.llm._errors import failing_as, require_packages

Audio = str | os.PathLike[str] | bytes | IO[bytes] | NDArray[np.floating[Any]]

# Those that hold their own sound. A playlist would have FFmpeg open other files, or the network.
_CONTAINERS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,eac3,flac,flv,matroska,mov,mp3,mpeg,mpegts,ogg,w64,wav,wv"
)
_BLOCK_FRAMES = 4096


def _frames_of(container: Any) -> Iterator[Any]:
    import av

    for packet in container.demux(container.streams.best("audio")):
        # As players do: tags, and a last packet that was cut, are common.
        with contextlib.suppress(av.InvalidDataError):
            yield from packet.decode()


def _mono_pieces(file: IO[bytes], rate: int) -> Generator[NDArray[np.float32], None, None]:
    import av

    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
    with av.open(file, "r", container_options=options) as container:
        if not container.streams.audio:
            raise ValueError("it has no sound")
        # Files that were joined may change their form on the way.
        for _, frames in itertools.groupby(
            _frames_of(container), lambda frame: (frame.format.name, frame.layout.name, frame.rate)
        ):
            resampler = av.AudioResampler("flt", rate=rate)
            for frame in itertools.chain(frames, [None]):
                for piece in resampler.resample(frame):
                    yield piece.to_ndarray().reshape(piece.samples, -1).mean(1)


def read_audio(audio: Audio, rate: int, most_seconds: float | None = None) -> NDArray[np.float32]:
    """The mean of its channels, at `rate`."""
    if isinstance(audio, np.ndarray):
        if audio.ndim != 1 or audio.dtype.kind != "f":
            given = f"{audio.dtype}{[*audio.shape]}"
            raise Error(f"samples must be one row of floats, at {rate} a second; it got {given}")
        name, pieces = "the audio", [audio]
    else:
        require_packages("an audio file", "speech", "av")
        is_path = isinstance(audio, str | os.PathLike)
        name, pieces, count = str(audio) if is_path else "the audio", [], 0
        with failing_as(f"read {name}"), contextlib.ExitStack() as stack:
            if isinstance(audio, str | os.PathLike):
                audio = stack.enter_context(open(audio, "rb"))
            file = io.BytesIO(audio) if isinstance(audio, bytes) else audio
            for piece in stack.enter_context(contextlib.closing(_mono_pieces(file, rate))):
                pieces.append(piece)
                if most_seconds and (count := count + len(piece)) > most_seconds * rate:
                    raise Error(f"{name} is longer than the limit of {most_seconds:g} seconds")
    samples = np.concatenate([np.zeros(0, np.float32), *pieces], dtype=np.float32)
    if not len(samples):
        raise Error(f"{name} has no samples")
    if not np.isfinite(samples).all():
        raise Error(f"{name} has samples that are not finite")
    return samples


def log_mel(
    samples: NDArray[np.float32], filters: NDArray[np.float32], hop: int
) -> NDArray[np.float32]:
    """[bands, frames], as transformers' `WhisperFeatureExtractor` gives it."""
    size = 2 * (filters.shape[1] - 1)
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(samples, size // 2, "reflect"), size)
    frames, window = frames[::hop][:-1], np.hanning(size + 1)[:-1]
    levels = np.empty((len(filters), len(frames)), np.float32)
    for start in range(0, len(frames), _BLOCK_FRAMES):
        powers = abs(np.fft.rfft(frames[start : start + _BLOCK_FRAMES] * window)) ** 2
        levels[:, start : start + len(powers)] = np.log10(np.maximum(filters @ powers.T, 1e-10))
    np.maximum(levels, levels.max() - 8, out=levels)
    levels += 4
    levels /= 4
    return levels
