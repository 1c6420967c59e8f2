"""The steps of device-perf.yaml, run as a job would run them, with a folder for the remote."""

import json
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import mkdtemp

import pytest
import yaml
from support import EXAMPLES

ROOT = Path(__file__).parents[2]
WORKFLOW = yaml.safe_load((ROOT / ".github/workflows/device-perf.yaml").read_text())
SERIES = "android-baseline/Ubuntu 24.04-Release-plain"
# These set up a runner, for which the build under test stands in.
SETTING_UP = ("pip ", "python ")


def evaluate(expression, context):
    """As much of GitHub's expressions as the workflow uses."""
    words = {"&&": " and ", "||": " or ", "!=": "!=", "!": " not "}
    python = re.sub(
        r"'[^']*'|&&|\|\||!=?|\b\w+\.[\w.-]+",
        lambda m: m[0] if m[0][0] == "'" else words.get(m[0]) or repr(context.get(m[0], "")),
        expression,
    )
    functions = {
        "cancelled": lambda: False,
        "contains": lambda items, item: item in items,
        "fromJSON": json.loads,
        "hashFiles": lambda name: "found" * (context["folder"] / name).exists(),
    }
    value = eval(python.strip(), functions)
    return json.dumps(value) if isinstance(value, bool) else value


def expand(text, context):
    return re.sub(r"\$\{\{(.*?)\}\}", lambda m: evaluate(m[1], context), str(text))


def git(folder, *words):
    identity = ("-c", "user.name=a", "-c", "user.email=a@example.com")
    return subprocess.check_output(["git", "-C", folder, *identity, *words], text=True)


class Repository:
    def __init__(self, folder):
        self.folder, self.remote = folder, folder / "remote.git"
        source = folder / "source"
        shutil.copytree(ROOT / ".github", source / ".github")
        shutil.copy(ROOT / ".gitignore", source)
        git(source, "init", "--quiet", "--initial-branch=main")
        git(source, "add", "--all")
        git(source, "commit", "--quiet", "--message=first")
        git(folder, "clone", "--quiet", "--bare", source, self.remote)

    def stored(self, name):
        """Empty if the branch has no such file."""
        words = ["git", "-C", self.remote, "show", f"perf-results:{SERIES}/{name}"]
        return subprocess.run(words, capture_output=True, text=True).stdout

    def edit_baseline(self, **counters):
        folder = Path(mkdtemp(dir=self.folder))
        git(folder, "clone", "--quiet", "--branch=perf-results", self.remote, ".")
        baseline = json.loads(self.stored("baseline.json"))
        baseline["models"][0]["counters"].update(counters)
        (folder / SERIES / "baseline.json").write_text(json.dumps(baseline))
        git(folder, "commit", "--quiet", "--all", "--message=edit")
        git(folder, "push", "--quiet")

    def run(self, models="a", file="digits.pt2", given=(), **inputs):
        """Runs the job `measure` in a fresh checkout. Gives whether it passed, and its log."""
        folder = Path(mkdtemp(dir=self.folder))
        git(folder, "clone", "--quiet", "--depth=1", self.remote.as_uri(), ".")
        (folder / "build/wheel/pumice/bin").mkdir(parents=True)
        (folder / "build/wheel/pumice/bin/pumice").symlink_to(shutil.which("pumice"))
        (folder / "benchmarks").mkdir()
        lines = [f'models.{name}.file = "{EXAMPLES / file}"\n' for name in models]
        (folder / "benchmarks/suite.toml").write_text("".join(lines))
        context = {
            "folder": folder,
            "matrix.architecture": "android-baseline",
            "github.ref_name": "main",
            "github.event.repository.default_branch": "main",
            **{f"inputs.{name.replace('_', '-')}": value for name, value in inputs.items()},
            **dict(given),
        }
        job, passed, log = WORKFLOW["jobs"]["measure"], True, ""
        for name, text in (WORKFLOW["env"] | job["env"]).items():
            context[f"env.{name}"] = expand(text, context)
        for step in job["steps"]:
            condition = step.get("if", "true")
            if step.get("run", "pip ").startswith(SETTING_UP):
                continue
            if expand(condition, context) != "true" or not (passed or "cancelled" in condition):
                continue
            texts = WORKFLOW["env"] | job["env"] | step.get("env", {})
            environment = {name: expand(text, context) for name, text in texts.items()}
            environment |= {"GITHUB_SHA": "abc", "GITHUB_RUN_ID": folder.name}
            environment["GITHUB_STEP_SUMMARY"] = str(folder / "summary")
            done = subprocess.run(
                ["bash", "-eo", "pipefail", "-c", step["run"]],
                cwd=folder,
                env=os.environ | environment,
                capture_output=True,
                text=True,
            )
            passed, log = passed and done.returncode == 0, log + done.stdout + done.stderr
        self.summary = folder / "summary"
        return passed, log

    def passes(self, *arguments, **inputs):
        passed, log = self.run(*arguments, **inputs)
        assert passed, log

    def fails(self, message, *arguments, **inputs):
        """A job that fails also leaves the baseline alone."""
        before = self.stored("baseline.json")
        passed, log = self.run(*arguments, **inputs)
        assert not passed and message in log, log
        assert self.stored("baseline.json") == before


@pytest.fixture
def repository(tmp_path):
    return Repository(tmp_path)


def dispatches(repository):
    return json.loads(repository.stored("baseline.json"))["models"][0]["counters"]["dispatches"]


def test_a_baseline_is_made_only_on_request_and_outlives_the_job(repository):
    repository.fails("has no baseline. Run the workflow with first-baseline")
    repository.passes(first_baseline=True)
    repository.passes()
    assert "Passed: 1 unchanged" in repository.summary.read_text()
    repository.fails("b on android-baseline cannot be judged", "ab")
    repository.passes("ab", first_baseline=True)
    repository.fails("b on android-baseline was not run", "a")
    repository.passes("ab", requested_models="a")
    assert len(repository.stored("history.jsonl").splitlines()) == 7
    assert git(repository.remote, "rev-list", "--count", "main") == "1\n"


def test_a_regression_becomes_the_baseline_only_by_a_reset(repository):
    repository.passes(first_baseline=True)
    measured = dispatches(repository)
    repository.edit_baseline(dispatches=measured - 1)
    repository.fails("regressed")
    repository.fails("regressed", first_baseline=True)
    repository.fails("cannot open", file="none.pt2", reset_baseline=True)
    repository.passes(reset_baseline=True)
    assert dispatches(repository) == measured


def test_only_the_default_branch_moves_the_baseline_by_itself(repository):
    repository.passes(first_baseline=True)
    measured = dispatches(repository)
    repository.edit_baseline(dispatches=measured + 1)
    repository.passes(given={"github.ref_name": "trial"})
    assert dispatches(repository) == measured + 1
    repository.passes()
    assert dispatches(repository) == measured


def test_jobs_at_once_lose_no_run(repository):
    repository.passes(first_baseline=True)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(repository.passes, "aaaa"))
    assert len(repository.stored("history.jsonl").splitlines()) == 5


def test_results_that_cannot_be_kept_fail_the_job(repository):
    git(repository.remote, "config", "receive.hideRefs", "refs/heads/perf-results")
    repository.fails("could not be pushed", first_baseline=True)


def test_a_missing_runner_or_device_fails_at_once(repository):
    runs_on = WORKFLOW["jobs"]["measure"]["runs-on"]
    unlisted = {"matrix.architecture": "mali"}
    listed = {**unlisted, "vars.PERF_RUNNERS": '["mali"]'}
    assert (expand(runs_on, unlisted), expand(runs_on, listed)) == ("ubuntu-24.04", "mali")
    repository.fails("No runner has the label mali", given=unlisted)
    repository.fails("there is no mali device here", given=listed, first_baseline=True)
    assert not git(repository.remote, "branch", "--list", "perf-results")


@pytest.mark.parametrize(
    ("platform", "build_type", "status"),
    [("Ubuntu 22.04", "TSan", 0), ("Ubuntu 20.04", "Release", 2), ("Ubuntu 24.04", "Fast", 2)],
)
def test_a_caller_gets_the_build_that_it_names(platform, build_type, status):
    environment = os.environ | {"PLATFORM": platform, "BUILD_TYPE": build_type}
    script = WORKFLOW["jobs"]["build"]["steps"][0]["run"]
    assert subprocess.run(["bash", "-c", script], env=environment).returncode == status
