"""`pumice compare` and `pumice history`, on results with times that the tests choose."""

import copy
import csv
import json
import random
import subprocess
from pathlib import Path

import pytest
from support import command, command_json
from test_plan import in_browser

STORED = Path(__file__).parents[1] / "stored"
SAMPLE = json.loads((STORED / "results_1.json").read_text())
QUIET = [1.0, 1.004, 0.996, 1.002, 0.998]


def model(name="a", scale=1.0, processes=QUIET, **changes):
    """A result with a median for each process, and samples that agree closely with it."""
    samples = [scale * time * jitter for time in processes for jitter in (0.9999, 1, 1.0001)]
    return {
        **copy.deepcopy(SAMPLE["models"][0]),
        "name": name,
        "median_ms": scale * processes[0],
        "samples_per_process": [3] * len(processes),
        "samples_ms": samples,
        "device_samples_ms": samples,
        **changes,
    }


@pytest.fixture
def write(tmp_path):
    def write(name, *models, **changes):
        (tmp_path / name).write_text(json.dumps({**SAMPLE, "models": models, **changes}, indent=2))
        return tmp_path / name

    return write


@pytest.fixture
def verdicts(write):
    def verdicts(before, after, *flags):
        files = (write("before", *before), write("after", *after))
        done = subprocess.run(["pumice", "compare", *files, "--json", *flags], capture_output=True)
        comparison = json.loads(done.stdout)
        found = [entry["verdict"] for entry in comparison["models"]]
        assert (
            done.returncode
            == (not comparison["passed"])
            == bool({"regressed", "failed", "new", "not_run", "not_judged"} & {*found})
        )
        return found

    return verdicts


def test_a_slowdown_must_be_past_the_margin_and_beyond_noise(verdicts):
    for scale, verdict in [(1.04, "unchanged"), (1.07, "regressed"), (0.9, "improved")]:
        assert verdicts([model()], [model(scale=scale)]) == [verdict]
    assert verdicts([model(margin=0.1)], [model(scale=1.07, margin=0.1)]) == ["unchanged"]
    assert verdicts([model()], [model(scale=1.04)], "--margin", "3%") == ["regressed"]
    # The samples of each process agree, but processes do not.
    loud = [1.0, 1.2, 0.85, 1.1, 0.9]
    assert verdicts([model(processes=loud)], [model(scale=1.1, processes=loud)]) == ["noisy"]
    device_only = model(device_samples_ms=model(scale=1.1)["samples_ms"])
    assert verdicts([model()], [device_only]) == ["regressed"]


def test_more_models_bring_no_more_false_alarms(verdicts):
    generator = random.Random(0)

    def run():
        noise = [[generator.lognormvariate(0, 0.08) for _ in range(5)] for _ in range(400)]
        return [model(f"m{i}", processes=times, kernels=[]) for i, times in enumerate(noise)]

    found = verdicts(run(), run())
    assert found.count("noisy") > 40
    assert not {"regressed", "not_judged"} & {*found}


def test_any_worse_counter_fails(verdicts):
    counters = model()["counters"]
    for name, value in counters.items():
        more = model(counters={**counters, name: value + 1})
        assert verdicts([model()], [more]) == ["regressed"]
        assert verdicts([more], [model()]) == ["improved"]


def test_models_that_are_new_failed_or_left_out(verdicts):
    after = [model("a"), model("c"), {"name": "d", "architecture": "", "error": "it broke"}]
    assert verdicts([model("a"), model("b")], after) == ["unchanged", "new", "failed", "not_run"]


def test_every_output_names_the_kernel_and_keeps_names_as_text(write, tmp_path):
    name = '=1+1,"|<b>'
    slower = model(name, scale=1.3)
    slower["kernels"][2]["time_us"] += 1000
    slower["kernels"][1]["time_us"] += 10
    files = (write("before", model(name)), write("after", slower))
    flags = ("--csv", tmp_path / "csv", "--markdown", tmp_path / "md")
    text = command("compare", *files, *flags, status=1).stdout
    (entry,) = json.loads(command("compare", *files, "--json", status=1).stdout)["models"]
    assert [kernel["name"] for kernel in entry["kernels"]] == ["conv2d_1"]
    assert "conv2d_1" in text
    assert "+30.0%" in text
    first = next(csv.DictReader((tmp_path / "csv").open(newline="")))
    assert (first["model"], float(first["change"])) == ("'" + name, 0.3)
    markdown = (tmp_path / "md").read_text()
    assert r'| =1+1,"\|\<b\> |' in markdown
    assert r"conv2d\_1" in markdown


def test_accepting_takes_only_improvements(write, tmp_path):
    baseline = tmp_path / "baseline"
    command("compare", baseline, write("first", model("a"), model("b")), "--accept")
    first = baseline.read_text()
    better = write("better", model("a", 0.5), model("b", 1.04), model("c"), commit="later")
    assert "--accept" in command("compare", baseline, better, status=1).stderr
    faster = write("faster", model("a", 0.5), model("b"))
    assert "--accept would" in command("compare", baseline, faster).stderr
    mixed = write("mixed", model("a", 0.5), model("b", 2))
    command("compare", baseline, mixed, "--accept", status=1)
    assert baseline.read_text() == first
    command("compare", baseline, better, "--accept")
    kept = {entry["name"]: entry for entry in json.loads(baseline.read_text())["models"]}
    assert {name: entry["median_ms"] for name, entry in kept.items()} == {"a": 0.5, "b": 1, "c": 1}
    assert kept["b"]["kept_from"]["commit"] == SAMPLE["commit"]


def test_what_cannot_be_compared_is_refused(write):
    baseline, device = write("before", model()), model()["device"]
    other_unit = model(device={**device, "uuid": "another"})
    for after, message in [
        (model(device={**device, "name": "another"}), "different devices"),
        (model(architecture="mali", device={**device, "name": "Mali"}), "different devices"),
        (other_unit, "--allow-other-unit"),
        (model("b"), "the baseline has a, and the results have b"),
        (model(processes=[1.0]), "at least 3"),
        (model(samples_per_process=[10**15]), "samples_per_process"),
        (model(counters={}), "after cannot be read"),
        (model(counters={}), "models[0].counters.dispatches is missing"),
        (model(samples_ms=[1, "2"]), "models[0].samples_ms[1] must be a number"),
        (model(batch=1e30), "models[0].batch must be a whole number"),
        (model(device=None), "a on llvmpipe must have an error, or else"),
    ]:
        assert message in command("compare", baseline, write("after", after), status=2).stderr
    command("compare", baseline, write("after", other_unit), "--allow-other-unit")
    later = write("after", model(), format_version=2)
    assert "later release" in command("compare", baseline, later, status=2).stderr
    for text in ("", "[]", "null", baseline.read_text()[:200]):
        later.write_text(text)
        assert "after cannot be read" in command("compare", baseline, later, status=2).stderr


def test_stored_files_of_version_1_open():
    results = STORED / "results_1.json"
    assert command_json("compare", results, results)["models"][0]["verdict"] == "unchanged"
    (series,) = command_json("history", STORED / "history_1.jsonl")["series"]
    assert series["runs"][0]["median_ms"] == SAMPLE["models"][0]["median_ms"]


def test_rewriting_results_drops_nothing(write, tmp_path):
    command("compare", tmp_path / "copy", STORED / "results_1.json", "--accept")
    assert (tmp_path / "copy").read_bytes() == (STORED / "results_1.json").read_bytes()

    later = {"of_a_later_release": [{"x": None}, 1.5]}
    one = model(inputs=[{"dtype": "float32", "shape": [2], **later}], **later)
    one["kept_from"] = {"date": "then", "commit": "abc", "build": {}, **later}
    for part in (one["device"], one["counters"], one["kernels"][0]):
        part.update(later)
    in_suite = write("in_suite", one, build={**SAMPLE["build"], **later}, **later)
    lone = tmp_path / "lone"
    heading = {key: SAMPLE[key] for key in ("format_version", "date", "commit", "build")}
    lone.write_text(json.dumps({**heading, "requested": {"models": ["a"]}, **one}))
    for path in (in_suite, lone):
        command("compare", path.with_suffix(".new"), path, "--accept")
        wanted = json.loads(path.read_text())
        wanted.pop("requested", None)
        assert json.loads(path.with_suffix(".new").read_text()) == wanted


def test_a_history_survives_a_line_cut_anywhere(write, tmp_path):
    history, results = tmp_path / "history", write("results", model())
    line = (STORED / "history_1.jsonl").read_bytes()
    for whole in (0, 1):
        for cut in (1, 9, 30, len(line) - 2):
            history.write_bytes(line * whole + line[:cut])
            done = command("history", history, "--add", results, "--json")
            assert f"line {whole + 1} is incomplete" in done.stderr
            assert sum(len(one["runs"]) for one in json.loads(done.stdout)["series"]) == whole + 1
    before = results.read_text()
    assert "not a history" in command("history", results, "--add", results, status=2).stderr
    assert results.read_text() == before


def test_unlike_runs_are_series_of_their_own(tmp_path):
    run = json.loads((STORED / "history_1.jsonl").read_text())
    first = run["models"][0]
    unlike = {
        "precision=fp16": {"options": {"precision": ["fp16"]}},
        "of_a_later_release=a,b": {"options": {"of_a_later_release": ["a", "b"]}},
        "batch=64": {"batch": 64},
        "file.type=.pte": {"file": "digits.pte"},
    }
    like = {"options": {"device": ["0"]}, "file": "elsewhere/digits.pt2"}
    runs = [{**run, "models": [{**first, **change}]} for change in [{}, like, *unlike.values()]]
    runs.append({**run, "build": {**run["build"], "type": "Debug"}})
    runs.append({**run, "build": {**run["build"], "commit": "next", "version": "9"}})
    (tmp_path / "history").write_text("".join(json.dumps(run) + "\n" for run in runs * 2))
    series = command_json("history", tmp_path / "history")["series"]
    assert sorted(len(one["runs"]) for one in series) == [2] * 5 + [6]
    for mark in [*unlike, "build.type=Debug"]:
        assert sum(mark in one["variant"].split() for one in series) == 1
    assert "precision=fp16: 2 runs" in command("history", tmp_path / "history").stdout


def test_the_trend_marks_change_points(tmp_path):
    generator, name = random.Random(0), "</script><b>"
    run = json.loads((STORED / "history_1.jsonl").read_text())
    lines = []
    for day in range(30):
        time = generator.gauss(1.2 if day >= 12 else 1, 0.01) * (2 if day == 5 else 1)
        run["models"][0].update(name=name, median_ms=time)
        run["models"][0]["counters"]["dispatches"] = 3 if day >= 20 else 4
        lines.append(json.dumps({**run, "commit": f"day{day}"}))
    (tmp_path / "history").write_bytes(("\ufeff" + "\r\n".join(lines)).encode())
    trend = command_json("history", tmp_path / "history", "--html", tmp_path / "trend.html")
    changes = [(change["run"], change["metric"]) for change in trend["series"][0]["changes"]]
    assert changes == [(12, "median_ms"), (20, "dispatches")]
    script = """
        const all = query => [...document.querySelectorAll(query)];
        return [all("h2")[0].textContent, all("b").length, all(".median_ms circle").length,
                all("line.change").map(line => line.classList[1] + line.textContent.split(",")[1])];
    """
    page = (tmp_path / "trend.html").read_text()
    title, injected, dots, marks = in_browser(page, script, tmp_path)
    assert (title.split(" on ")[0], injected, dots) == (name, 0, 30)
    assert [mark.split(":")[0] for mark in marks] == ["worse day12", "better day20"]
