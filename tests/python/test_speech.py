"""Whisper, on speech that espeak-ng makes."""

import functools
import io
import json
import socket
import subprocess
import sys
import wave

import av
import numpy as np
import pytest
import transformers as hf
from support import CPU, GPU, new_path
from test_llm import saved
from test_packed_folders import without_pytorch

import pumice
from pumice import llm, speech
from pumice.llm._checkpoint import Checkpoint
from pumice.speech.__main__ import main
from pumice.speech._audio import log_mel, read_audio

WHISPER, RATE = "openai/whisper-tiny", 16_000
SHORT = "The weather is very nice today. We will go to the river."
GERMAN = "Guten Morgen. Das Wetter ist heute sehr schön, und wir gehen in die Stadt."
LONG = " ".join(
    f"On {day} we went to the {place}, and we stayed there until the evening."
    for day, place in zip(
        ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"],
        ["market", "station", "river", "library", "mountains", "museum", "garden"],
        strict=True,
    )
)


@functools.cache
def spoken(text, voice="en-us"):
    path = new_path(".wav")
    subprocess.run(["espeak-ng", "-v", voice, "-s", "130", "-w", path, text], check=True)
    return path


@functools.cache
def whisper():
    return speech.load(WHISPER, **CPU)


@functools.cache
def reference():
    module = hf.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    return module, hf.WhisperProcessor.from_pretrained(WHISPER)


def as_transformers(path, prompt=None, timestamps=False, **settings):
    """The text, and the times of each segment."""
    (module, processor), samples = reference(), read_audio(path, RATE)
    whole = {"truncation": False, "padding": "longest"} if len(samples) > 30 * RATE else {}
    inputs = processor(
        samples, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **whole
    )
    if prompt:
        settings["prompt_ids"] = processor.get_prompt_ids(prompt, return_tensors="pt")
    found = module.generate(
        **inputs, return_timestamps=timestamps, return_segments=True, **settings
    )
    text = processor.decode(found["sequences"][0], skip_special_tokens=True).strip()
    return text, [(float(own["start"]), float(own["end"])) for own in found["segments"][0]]


@pytest.mark.parametrize(
    ("said", "language", "settings"),
    [
        ((SHORT,), "en", {}),
        ((SHORT,), "en", {"timestamps": True}),
        ((GERMAN, "de"), "de", {}),
        pytest.param((LONG,), "en", {"timestamps": True}, marks=pytest.mark.slow),
        pytest.param((SHORT,), "en", {"prompt": "A diary:"}, marks=pytest.mark.slow),
        pytest.param(
            (GERMAN, "de"),
            "de",
            {"task": "translate", "language": "german"},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["short", "timestamps", "detected", "long", "prompt", "translated"],
)
def test_the_text_is_that_of_transformers(said, language, settings):
    ours = whisper().transcribe(spoken(*said), **settings)
    text, times = as_transformers(spoken(*said), **settings)
    assert (ours.text, ours.language) == (text, language) and len(text) > 30
    assert (ours.duration > 30) == (said[0] is LONG)
    if settings.get("timestamps"):
        found = [(own.start, own.end) for own in ours.segments]
        np.testing.assert_allclose(found, np.minimum(times, ours.duration), atol=1e-3)


@pytest.mark.slow
def test_the_gpu_gives_the_same_text():
    heard = speech.load(WHISPER, **GPU).transcribe(spoken(SHORT), timestamps=True)
    assert heard == whisper().transcribe(spoken(SHORT), timestamps=True)


def test_the_features_are_those_of_transformers():
    extractor = hf.WhisperFeatureExtractor(feature_size=128)
    samples = np.random.default_rng(0).normal(0, 0.1, 45 * RATE + 77).astype(np.float32)
    expected = extractor(samples, sampling_rate=RATE, truncation=False, padding="longest")
    ours = log_mel(samples, extractor.mel_filters.T.astype(np.float32), 160)
    np.testing.assert_allclose(ours, expected.input_features[0], atol=1e-4)


def tone(rate):
    return 0.3 * np.sin(2 * np.pi * 440 / rate * np.arange(rate, dtype=np.float32))


def encoded(container, codec, rate, layout):
    """A second of a tone, in the first channel alone."""
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        stream = output.add_stream(codec, rate, layout=layout)
        planes = np.zeros((stream.layout.nb_channels, rate), np.float32)
        planes[0] = tone(rate)
        frame = av.AudioFrame.from_ndarray(planes, "fltp", layout)
        frame.rate = rate
        output.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue(), len(planes)


@pytest.mark.parametrize(
    "form",
    [
        ("wav", "pcm_u8", 8000, "mono"),
        ("wav", "pcm_s24le", 96_000, "5.1"),
        ("wav", "pcm_f32le", 11_025, "7.1"),
        ("flac", "flac", 44_100, "stereo"),
        ("mp3", "mp3", 22_050, "stereo"),
        ("ogg", "libopus", 48_000, "stereo"),
        ("webm", "libopus", 48_000, "mono"),
        ("mp4", "aac", 32_000, "stereo"),
    ],
    ids=str,
)
def test_any_usual_file_gives_the_mean_of_its_channels(form):
    data, channels = encoded(*form)
    samples = read_audio(data, RATE)
    assert abs(len(samples) - RATE) < 0.05 * RATE
    levels = abs(np.fft.rfft(samples[2000:10_000])) / 4000
    assert levels.argmax() == 220 and levels.max() == pytest.approx(0.3 / channels, rel=0.06)


def test_tags_in_any_encoding_and_a_file_that_was_cut():
    data = encoded("wav", "pcm_s16le", RATE, "mono")[0]
    assert b"Lavf" in data
    whole = read_audio(data, RATE)
    np.testing.assert_array_equal(read_audio(data.replace(b"Lavf", b"Caf\xe9"), RATE), whole)
    np.testing.assert_array_equal(read_audio(data[:-2001], RATE)[:14_000], whole[:14_000])


def test_a_playlist_opens_no_other_file_or_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.ts"
        for text in [
            f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n",
            f"ffconcat version 1.0\nfile '{spoken(SHORT)}'\n",
        ]:
            with pytest.raises(pumice.Error, match="cannot read the audio"):
                read_audio(text.encode(), RATE)
        with pytest.raises(pumice.Error, match="No such file"):
            read_audio(url, RATE)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def no_frames():
    with wave.open(file := io.BytesIO(), "wb") as output:
        output.setparams((1, 2, RATE, 0, "NONE", ""))
    return file.getvalue()


@pytest.mark.parametrize(
    ("audio", "settings", "message"),
    [
        (b"", {}, "cannot read"),
        (b"plain text" * 99, {}, "cannot read"),
        (no_frames(), {}, "no samples"),
        (np.zeros((2, 9), np.float32), {}, "one row of floats"),
        (np.full(9, np.nan), {}, "not finite"),
        (encoded("flac", "flac", RATE, "mono")[0], {"most_seconds": 0.5}, "longer than the limit"),
        (np.zeros(9), {"language": "Klingon"}, "the language must be one of"),
        (np.zeros(9), {"task": "sing"}, "the task must be"),
        (np.zeros(9), {"prompt": "<|de|>"}, "special tokens"),
    ],
    ids=range(9),
)
def test_bad_input_is_refused(audio, settings, message):
    with pytest.raises(pumice.Error, match=message):
        whisper().transcribe(audio, **settings)


def test_a_model_of_another_kind_is_refused():
    with pytest.raises(pumice.Error, match=r"is a speech model, and pumice\.llm takes"):
        llm.load(WHISPER, **CPU)
    with pytest.raises(pumice.Error, match=r"is a language model, and pumice\.speech takes"):
        speech.load(saved("gpt2")[1], **CPU)


def test_options_for_language_models_pack_no_second_copy(tmp_path):
    assert Checkpoint(WHISPER, 4096, slots=8).folder.path == whisper()._checkpoint.folder.path
    whisper().save(tmp_path)
    assert Checkpoint(tmp_path, 4096, slots=8).kind == "speech"


def test_subtitles_keep_their_text_as_text():
    segments = [
        speech.Segment(0.5, 59.9996, "a <b> &\n\n-->", []),
        speech.Segment(3661, 3662, "é", []),
    ]
    transcript = speech.Transcript("", "en", 3662, segments)
    assert transcript.format("srt") == (
        "1\n00:00:00,500 --> 00:01:00,000\na <b> & - ->\n\n2\n01:01:01,000 --> 01:01:02,000\né\n\n"
    )
    assert transcript.format("vtt").startswith(
        "WEBVTT\n\n1\n00:00:00.500 --> 00:01:00.000\na &lt;b&gt; &amp; --&gt;\n\n2\n"
    )


def test_the_command(tmp_path, capfd, monkeypatch):
    path, expected = spoken(SHORT), whisper().transcribe(spoken(SHORT), timestamps=True)
    status, text, notes = without_pytorch(
        "pumice.speech", WHISPER, path, "--device=cpu", "--format=json"
    )
    assert status == 0 and "s of English" in notes
    assert json.loads(text)["segments"] == [own._asdict() for own in expected.segments]

    def run(*arguments):
        capfd.readouterr()
        return main([WHISPER, "--device=cpu", *map(str, arguments)]), *capfd.readouterr()

    (broken := tmp_path / "broken.mp3").write_text("no sound")
    status, _, notes = run(broken, path, "--format=srt", "-o", tmp_path / "out")
    assert status == 2 and "broken.mp3" in notes
    assert [own.read_text() for own in (tmp_path / "out").iterdir()] == [expected.format("srt")]
    assert "the output for another" in run(path, spoken(GERMAN, "de"), "-o", tmp_path)[2]
    assert "there is no file" in run(tmp_path / "absent.wav")[2]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(path.read_bytes())))
    first = expected.segments[0]
    assert run("-", "--timestamps")[1].startswith(f"[0.00 - {first.end:.2f}] {first.text}\n")
