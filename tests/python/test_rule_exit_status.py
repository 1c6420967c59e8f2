"""Exit status 0 means that what was asked was judged, and was good.

Each row is a command that must not pass, beside the nearest one that must. The workflow's own
steps are in test_workflow.py.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import DEVICE, EXAMPLES, save
from test_bench import script
from test_compare import QUIET, SAMPLE, model
from torch import nn

WORDS = {
    "GPU": f"--device {DEVICE['index']}",
    "CPU": "--compute-units cpu_only",
    "ONCE": "--seconds 0 --processes 1",
    "THRICE": "--seconds 0 --processes 3",
    "PLAN": "--counters-only --architecture mali",
}
PREFIXES = {"NVIDIA": "nvidia-", "AMD": "amd-", "Intel": "intel-"}
ARCHITECTURE = PREFIXES.get(DEVICE["vendor"], "") + DEVICE["architecture"]
NO_DRIVER = {"VK_DRIVER_FILES": "none", "VK_ICD_FILENAMES": "none"}


class Cancelling(nn.Module):
    """Has a product that half precision gets wholly wrong, and puts it where `use` says."""

    def __init__(self, use):
        super().__init__()
        self.use = use
        weight = torch.randn(16, 16)
        self.weight = nn.Parameter(weight - weight.mean(0))
        self.register_buffer("kept", torch.zeros(8, 16))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return self.use(self, x, (x.sin() + 3000) @ self.weight)


def with_buffer(use, value):
    module = Cancelling(use)
    module.kept = value
    return module


def after_first_call(m, x, product):
    result = x + product * m.calls
    m.calls.add_(1)
    return result


def keeping(m, x, product):
    m.kept.copy_(product)
    return x + 1


def writing(m, x, product):
    result = x + 1
    x.copy_(product)
    return result


def poisoning(m, x, product):
    m.kept.copy_((-1 - x.abs()).sqrt())
    return x + 1


def appending(m, x, product):
    """To a cache with room for two calls, which starts as NaN."""
    m.kept.index_copy_(0, m.calls.long().reshape(1), x[:1] * 2)
    m.calls.add_(1)
    return x + 1


MODELS = {
    "late": lambda: Cancelling(after_first_call),
    "keeps": lambda: Cancelling(keeping),
    "writes": lambda: Cancelling(writing),
    "poisons": lambda: Cancelling(poisoning),
    "appends": lambda: with_buffer(appending, torch.full((2, 16), torch.nan)),
    "two": lambda: lambda x: (x + 1, x * 2),
    "nan": lambda: lambda x: (x + 1, (-1 - x.abs()).sqrt()),
    "some_nan": lambda: lambda x: x.sqrt(),
    "infinite": lambda: lambda x: (x.abs() + 200).exp(),
    "masks": lambda: lambda x: (x + 1, torch.full_like(x, -torch.inf)),
    "nothing": lambda: lambda x: x[x.sin() > 2],
}

DIGITS = 'models.a.file = "digits.pt2"\n'
SUITES = {
    "plain": DIGITS,
    "pair": DIGITS + 'models.b.file = "digits.pt2"\n',
    "empty": "",
    "timed": DIGITS + "models.a.expected.mali = { device_ms = 1e9, dispatches = 99 }\n",
    "counted": DIGITS + "models.a.expected.mali.dispatches = 99\n",
    "here": DIGITS + f"models.a.expected.{ARCHITECTURE}.dispatches = 1\n",
    "broken": DIGITS + 'models.a.expected.mali.dispatches = 99\nmodels.b.file = "none.pt2"\n',
    "base_timed": DIGITS + "models.a.expected.android-baseline.median_ms = 1e9\n",
    "elsewhere": 'architectures = ["android-baseline", "our-board"]\n' + DIGITS,
    "profile": 'architectures = ["android-baseline"]\n' + DIGITS,
    "short": 'models.a = { file = "two.pt2", inputs = ["x.npy"], outputs = ["y0.npy"] }\n',
}


def without(entry, *keys):
    return {key: value for key, value in entry.items() if key not in keys}


def results(*models, **changes):
    return {**SAMPLE, "models": models, **changes}


ZEROS = [0.0] * 3 * len(QUIET)
TIMES = ("median_ms", "samples_ms", "device_ms", "device_samples_ms")
IDLE = {**model()["counters"], "dispatches": 0}
RESULTS = {
    "a": results(model()),
    "ab": results(model(), model("b")),
    "a_of_ab": results(model(), requested={"models": ["a"]}),
    "lost_b": results(model(), requested={"models": ["a", "b"]}),
    "aa": results(model(), model(scale=9)),
    "none": results(),
    "failed": results({"name": "a", "architecture": "llvmpipe", "error": "it broke"}),
    "batch": results(model(scale=0.1, batch=4096)),
    "int4": results(model(scale=0.5, options={"weights": ["int4"]})),
    "defaults": results(model(options={"weights": ["model"], "device": ["0"]})),
    "debug": results(model(), build={**SAMPLE["build"], "type": "Debug"}),
    "wild": results(model(processes=[2, 9.5, 2.1, 9, 9.4])),
    "wild_baseline": results(model(processes=[0.1, 0.5, 0.11, 0.49, 0.48])),
    "mostly_wild": results(model(processes=[1, 9.5, 3, 9, 9.4])),
    "loud": results(model(processes=[1.0, 1.2, 1.05, 1.3, 1.1])),
    "wide": results(model(scale=1.5, margin=0.9)),
    "wide_and_fast": results(model(scale=0.5, margin=0.9)),
    "wide_and_less_fast": results(model(scale=0.7, margin=0.9)),
    "zero": results(model(samples_ms=ZEROS)),
    "zero_device": results(model(device_samples_ms=ZEROS)),
    "idle": results(model(device_samples_ms=ZEROS, counters=IDLE)),
    "no_device_time": results(without(model(), *TIMES[2:])),
    "no_samples": results(without(model(), "samples_ms", "device_samples_ms")),
    "negative": results(model(scale=-1)),
    "nan": results(model(scale=float("nan"))),
    "below_zero": results(model(counters={**IDLE, "dispatches": -1})),
    "once": results(model(processes=[1.0])),
    "planned": results(without(model(device={**model()["device"], "type": "planned"}), *TIMES)),
}
(PLANNED,) = RESULTS["planned"]["models"]
RESULTS["planned_by_name"] = results({**PLANNED, "architecture": PLANNED["device"]["name"]})

# Stand-ins for another build. Each edits the answer of every process after its first.
BUILDS = {
    "same": "pass",
    "dropping_out": 'answer["device"]["name"] = "another"',
    "failing": 'answer = {"error": "it broke", "status": 2}',
}

# Commands, of which all but the last must pass; the last one's status; and part of what it says.
ROWS = [
    # The device is missing.
    ("NO_DRIVER check digits.pt2", 3, "no GPU"),
    ("NO_DRIVER check two.pt2 -i x.npy --expected y0.npy --expected y1.npy", 3, "no GPU"),
    ("NO_DRIVER bench digits.pt2 ONCE", 3, "--compute-units cpu_only"),
    ("NO_DRIVER bench digits.pt2 ONCE --target mali", 3, "no GPU"),
    ("NO_DRIVER bench digits.pt2 --counters-only", 3, "no GPU"),
    ("NO_DRIVER bench digits.pt2 ONCE --architecture all", 3, "no GPU"),
    ("NO_DRIVER bench digits.pt2 THRICE --against ./same", 3, "no GPU"),
    ("NO_DRIVER bench timed.toml ONCE", 3, "no GPU"),
    ("NO_DRIVER bench timed.toml ONCE --accept", 3, "no GPU"),
    ("NO_DRIVER profile digits.pt2 --seconds 0", 3, "no GPU"),
    ("NO_DRIVER tune digits.pt2 --budget 0", 3, "no GPU"),
    ("NO_DRIVER sweep --blocks 1", 3, "no GPU"),
    ("NO_DRIVER bench timed.toml ONCE CPU", 0, "Timed on"),
    ("NO_DRIVER profile digits.pt2 --seconds 0 CPU", 0, "conv2d"),
    ("NO_DRIVER bench timed.toml PLAN", 0, "Passed"),
    ("NO_DRIVER bench counted.toml --counters-only --target mali", 0, "Passed"),
    ("bench digits.pt2 ONCE --architecture mali", 3, "--counters-only"),
    ("bench timed.toml ONCE --architecture mali", 3, "no mali device"),
    ("bench timed.toml ONCE --architecture all GPU", 3, "device_ms is expected"),
    ("bench counted.toml ONCE --architecture all GPU", 0, "Passed"),
    ("bench base_timed.toml ONCE --architecture android-baseline", 3, "median_ms is expected"),
    ("bench counted.toml ONCE GPU", 3, "has expected values for mali"),
    ("bench elsewhere.toml --architecture all --counters-only", 3, "no our-board device"),
    ("bench profile.toml --architecture all", 0, "Nothing was timed"),
    ("bench profile.toml --architecture all --require-device", 3, "no android-baseline device"),
    # The CPU has nothing to be checked against but files.
    ("check digits.pt2 CPU", 2, "--expected"),
    ("check digits.pt2 CPU --repeat 2", 2, "--expected"),
    ("check two.pt2 GPU --operator-blocklist aten.add,aten.mul", 2, "nothing runs on a GPU"),
    ("check two.pt2 CPU -i x.npy --expected y0.npy --expected y1.npy", 0, "PASSED"),
    ("check two.pt2 CPU -i x.npy --expected y0.npy --expected y0.npy", 1, "output_1"),
    # All that a call gives or changes is judged.
    *[
        (f"{command} {arguments}", status, message)
        for command in ("check GPU", "bench GPU ONCE")
        for arguments, status, message in [
            ("two.pt2 -i x.npy --expected y0.npy", 2, "2 outputs, but got 1"),
            ("two.pt2 -i x.npy" + " --expected y0.npy" * 3, 2, "2 outputs, but got 3"),
            ("keeps.pt2 --precision fp16", 1, "the state b_kept does not match"),
            ("late.pt2 --precision fp16", 1, "of call 2 does not match"),
            ("writes.pt2 --precision fp16", 1, "the written input x does not match"),
            ("poisons.pt2", 1, "the state b_kept cannot be judged"),
            ("nan.pt2", 1, "output_1 cannot be judged"),
            ("infinite.pt2", 1, "no finite values to compare"),
            ("masks.pt2", 0, ""),
            ("nothing.pt2", 1, "no finite values to compare"),
            *[
                (f"{name}.pt2 --precision fp16 --fp32-paths .", 0, "")
                for name in ("late", "writes")
            ],
            ("appends.pt2", 0, ""),
            ("some_nan.pt2", 0, ""),
        ]
    ],
    ("tune keeps.pt2 GPU --precision fp16 --budget 0", 2, "the state b_kept"),
    ("tune nan.pt2 GPU --budget 0", 2, "cannot be judged"),
    ("bench short.toml ONCE CPU", 1, "2 outputs, but got 1"),
    ("bench two.pt2 PLAN -i x.npy --expected y0.npy --expected y0.npy", 2, "only planned for"),
    # Suites.
    ("bench empty.toml PLAN", 2, "no models"),
    ("bench plain.toml PLAN --requested-models []", 2, "names nothing"),
    ("bench plain.toml --architecture ,", 2, "names nothing"),
    ("bench counted.toml PLAN --weights int4", 1, "weights is int4, not the default"),
    ("bench counted.toml PLAN --weights int4 --allow-unlike", 0, "weights is int4"),
    ("bench counted.toml PLAN CPU", 1, "compute_units is cpu_only"),
    ("bench counted.toml PLAN CPU --accept", 1, "cannot be accepted"),
    ("bench here.toml --counters-only GPU", 1, "regressed"),
    ("bench base_timed.toml ONCE GPU", 0, "Timed on"),
    ("bench counted.toml PLAN --weights model", 0, "Passed"),
    ("bench counted.toml PLAN --weights int4 --accept", 1, "cannot be accepted"),
    ("bench broken.toml PLAN --accept", 1, "is unchanged"),
    ("bench plain.toml PLAN --accept", 1, "no expected value"),
    ("bench counted.toml PLAN --accept", 0, "1 expected values changed"),
    # Another build.
    ("bench digits.pt2 PLAN --against ./same", 0, "Passed"),
    ("bench digits.pt2 CPU THRICE --against ./dropping_out", 1, "changed between processes"),
    ("bench digits.pt2 CPU THRICE --against ./failing", 1, "in the other build failed"),
    # A model or a baseline is missing.
    ("compare ab.json a.json", 1, "b on llvmpipe was not run"),
    ("compare ab.json a.json --accept", 1, "was not run"),
    ("compare ab.json lost_b.json", 1, "was not run"),
    ("compare ab.json a_of_ab.json", 0, "1 not requested"),
    ("compare a.json ab.json", 1, "it has no baseline"),
    ("compare a.json ab.json --accept; compare a.json ab.json", 0, "2 unchanged"),
    ("compare absent.json a.json", 2, "absent.json"),
    ("compare absent.json a.json --accept; compare absent.json a.json", 0, "1 unchanged"),
    ("compare none.json a.json", 1, "it has no baseline"),
    ("compare failed.json a.json", 1, "it has no baseline"),
    ("compare a.json failed.json", 1, "it broke"),
    ("compare none.json none.json", 2, "no model"),
    ("compare absent.json none.json --accept", 2, "no model"),
    ("compare absent.json once.json --accept", 2, "at least 3"),
    ("compare absent.json zero_device.json --accept", 1, "0 or missing"),
    ("compare aa.json a.json", 2, "twice"),
    ("history new.jsonl --add failed.json", 1, "it broke"),
    ("history new.jsonl --add none.json", 1, "nothing to judge"),
    ("history new.jsonl --add a.json", 0, "1 run"),
    *[
        (f"bench {before} -o 1.json; bench {after} -o 2.json; compare 1.json 2.json", *end)
        for before, after, *end in [
            ("pair.toml PLAN", "pair.toml PLAN --requested-models b", 0, "1 not requested"),
            ("pair.toml PLAN", "plain.toml PLAN", 1, "was not run"),
            (
                "digits.pt2 --counters-only --architecture all",
                "digits.pt2 PLAN",
                0,
                "not requested",
            ),
            ("digits.pt2 PLAN", "digits.pt2 PLAN CPU", 2, 'its result from "cpu"'),
            ("digits.pt2 PLAN", "digits.pt2 PLAN --precision fp16", 2, "precision is fp16"),
            ("two.pt2 PLAN", "narrow/two.pt2 PLAN", 2, "float32[8, 2], not float32[8, 16]"),
            ("two.pt2 CPU THRICE", "narrow/two.pt2 CPU THRICE", 2, "float32[8, 2]"),
            ("two.pt2 CPU THRICE -i x.npy", "two.pt2 CPU THRICE -i y0.npy", 2, "digest"),
            ("two.pt2 CPU THRICE -i x.npy", "two.pt2 CPU THRICE", 2, "digest"),
        ]
    ],
    (
        "bench two.pt2 CPU THRICE -i x.npy -o 1.json;"
        "bench two.pt2 CPU THRICE -i copy.npy -o 2.json; compare 1.json 2.json --margin 1e9%",
        0,
        "Passed",
    ),
    # Unlike things.
    ("compare a.json batch.json --accept", 2, "batch is 4096, not 2"),
    ("compare a.json int4.json --accept", 2, "weights is int4"),
    ("compare a.json int4.json --allow-unlike", 0, "weights is int4"),
    ("compare a.json int4.json --allow-unlike --accept", 2, "excludes"),
    ("compare a.json defaults.json", 0, "1 unchanged"),
    ("compare debug.json a.json", 2, "build.type is Release, not Debug"),
    ("compare a.json planned.json", 2, "only planned for"),
    ("compare planned.json a.json", 2, "only planned for"),
    ("compare planned_by_name.json planned.json", 0, "1 unchanged"),
    ("compare planned.json planned.json", 0, "1 unchanged"),
    # Times that say nothing, or are excused.
    ("compare a.json wild.json", 1, "regressed"),
    ("compare wild_baseline.json a.json", 1, "regressed"),
    ("compare a.json mostly_wild.json", 1, "its processes disagree"),
    ("compare a.json loud.json", 0, "1 noisy"),
    ("compare a.json wide.json", 1, "the baseline's margin of 5% holds"),
    ("compare a.json wide.json --margin 90%", 0, "1 unchanged"),
    ("compare a.json wide_and_fast.json --accept; compare a.json wide_and_less_fast.json", 1, "5%"),
    *[
        (f"compare {before}.json {after}.json", 1, "0 or missing")
        for odd in ("zero", "zero_device", "no_device_time", "no_samples")
        for before, after in [("a", odd), (odd, "a"), (odd, odd)]
        if (before, after) != ("no_device_time", "no_device_time")
    ],
    ("compare no_device_time.json no_device_time.json", 0, "no timestamps"),
    ("compare idle.json idle.json", 0, "1 unchanged"),
    ("compare a.json negative.json", 2, "negative"),
    ("compare a.json below_zero.json", 2, "negative"),
    ("compare a.json nan.json", 2, "cannot be read"),
]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    torch.manual_seed(0)
    x = torch.randn(8, 16)
    shutil.copy(EXAMPLES / "digits.pt2", folder)
    for name, make in MODELS.items():
        shutil.copy(save(make(), (x,)), folder / f"{name}.pt2")
    (folder / "narrow").mkdir()
    shutil.copy(save(MODELS["two"](), (torch.randn(8, 2),)), folder / "narrow/two.pt2")
    for name, tensor in {"x": x, "copy": x, "y0": x + 1, "y1": x * 2}.items():
        np.save(folder / name, tensor.numpy())
    for name, text in SUITES.items():
        (folder / f"{name}.toml").write_text(text)
    for name, document in RESULTS.items():
        (folder / f"{name}.json").write_text(json.dumps(document))
    for name, edit in BUILDS.items():
        program = f"import json; answer = json.loads(input()); {edit}; print(json.dumps(answer))"
        script(
            folder / name,
            'case "$*" in --version | *--first*) exec pumice "$@" ;; esac\n'
            f"pumice \"$@\" | {sys.executable} -S -c '{program}'",
        )
    return folder


def run(line, folder):
    words = shlex.split(" ".join(WORDS.get(word, word) for word in line.split()))
    environment = os.environ | (NO_DRIVER if words[0] == "NO_DRIVER" else {})
    words = [word for word in words if word != "NO_DRIVER"]
    program = (
        [sys.executable, "-m", "pumice.sweep"] if words[0] == "sweep" else ["pumice", words[0]]
    )
    done = subprocess.run(
        program + words[1:], cwd=folder, env=environment, capture_output=True, text=True
    )
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize(("commands", "status", "message"), ROWS, ids=[row[0] for row in ROWS])
def test_only_what_was_judged_good_passes(files, tmp_path, commands, status, message):
    def baselines():
        return {
            path: path.read_bytes() for path in [*folder.glob("*.json"), *folder.glob("*.toml")]
        }

    folder = shutil.copytree(files, tmp_path / "files")
    *earlier, last = commands.split(";")
    for line in earlier:
        found, printed = run(line, folder)
        assert found == 0, printed
    before = baselines()
    found, printed = run(last, folder)
    assert found == status, printed
    assert message in printed and "Validation Error" not in printed, printed
    if status != 0:
        assert baselines() == before
