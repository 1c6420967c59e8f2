"""Every file is written whole or not at all, keeps its mode, and gives nothing away."""

import copy
import os
import pickle
import re
import resource
import shlex
import shutil
import signal
import stat
import struct
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from support import CPU, DEVICE, EXAMPLES, MIXED, command, save
from test_llm import new_module, saved

import pumice
from pumice import _compile, llm

ON_CPU = "--compute-units cpu_only"
ON_GPU = f"--device {DEVICE['index']}"
QUICK = "--seconds 0.01 --processes 3"
COUNTED = "--counters-only --architecture android-baseline"
SUITE = (
    '[models.m]\nfile = "m.pt2"\ninputs = ["x.npy"]\nexpected.android-baseline.dispatches = 99\n'
)

# Each way in which a command writes: its arguments, the file, and the files that it reads.
COMMANDS = {
    "run -o": (f"run m.pt2 -i x.npy -o out {ON_CPU}", "out/output_0.npy", "m.pt2 x.npy"),
    "plan --html": ("plan m.pt2 --target t.json --html f", "f", "m.pt2 t.json"),
    "plan --shaders": ("plan m.pt2 --target t.json --shaders out", "out/0.comp", "m.pt2"),
    "plan --dump-ir": ("plan m.pt2 --target t.json --dump-ir out", "out/000-source.txt", "m.pt2"),
    **{
        f"profile {flag}": (f"profile m.pt2 -i x.npy --seconds 0 {ON_CPU} {flag} f", "f", "x.npy")
        for flag in ("--csv", "--trace", "--html")
    },
    "bench -o": (f"bench s.toml {COUNTED} -o f", "f", "s.toml m.pt2 x.npy"),
    "bench --baseline-output": (
        f"bench s.toml {COUNTED} --against other --baseline-output f",
        "f",
        "other",
    ),
    "bench --accept": (f"bench s.toml {COUNTED} --accept", "s.toml", ""),
    "pack -o": ("pack m.pt2 --weights int4 -o f", "f", "m.pt2"),
    "compare --csv": ("compare old.json new.json --csv f", "f", "old.json new.json"),
    "compare --markdown": ("compare old.json new.json --markdown f", "f", "old.json"),
    "compare --accept": ("compare old.json new.json --accept", "old.json", ""),
    "history --html": ("history h.jsonl --add new.json --html f", "f", "h.jsonl new.json"),
    "tune --tuning": (f"tune m.pt2 --budget 0 {ON_GPU} --tuning u.json", "u.json", "m.pt2"),
}
APPENDS = {"bench --history"}
READS = {"-i", "--labels", "--expected", "--against", "--add"}
each_command = pytest.mark.parametrize("name", COMMANDS)


def run(arguments, status=0, **settings):
    other = arguments.replace("--against other", "--against ./other")
    settings = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **settings}
    done = subprocess.run(["pumice", *shlex.split(other)], text=True, **settings)
    assert done.returncode == status, done.stderr
    return done


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prepared")
    shutil.copy(EXAMPLES / "digits.pt2", folder / "m.pt2")
    shutil.copy(EXAMPLES / "digit.npy", folder / "x.npy")
    (folder / "s.toml").write_text(SUITE)
    (folder / "t.json").write_text(run("devices --json").stdout)
    (folder / "u.json").write_text('{"format_version": 1, "devices": {}}')
    (folder / "other").write_text('#!/bin/sh\nexec pumice "$@"\n')
    (folder / "other").chmod(0o755)
    (folder / "out").mkdir()
    run(f"bench s.toml {COUNTED} -o new.json --history h.jsonl", cwd=folder)
    worse = re.sub(r'("dispatches": ?)\d+', r"\g<1>99", (folder / "new.json").read_text())
    (folder / "old.json").write_text(worse)
    return folder


@pytest.fixture
def here(prepared, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(prepared, tmp_path / "a private place"))
    return Path.cwd()


def contents_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def existing(path):
    if not os.path.exists(path):
        Path(path).write_text("precious")
    return Path(path)


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def fill_disk(room=8):
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))


def test_no_flag_that_names_a_file_is_left_out():
    names = re.findall(r"(?m)^  (\w+)  ", command("--help").stdout.partition("SUBCOMMANDS")[2])
    assert {"run", "history"} <= set(names)
    for name in names:
        for flag in re.findall(r"(?m)^ +(-[\w-]+)[^\n]*? (?:FILE|DIR)", run(f"{name} -h").stdout):
            assert flag in READS or f"{name} {flag}" in {*COMMANDS, *APPENDS}


@each_command
def test_a_command_keeps_the_mode_and_the_link_and_names_no_folder(name, here):
    arguments, written, _ = COMMANDS[name]
    behind = existing(written).rename("behind")
    Path(written).symlink_to(behind.resolve())
    behind.chmod(0o640)
    before, inode = behind.read_bytes(), behind.stat().st_ino
    run(re.sub(r"\b\w+\.(pt2|toml|jsonl?|npy)", lambda m: f"'{here / m[0]}'", arguments))
    assert Path(written).is_symlink() and mode_of(behind) == 0o640
    assert behind.read_bytes() != before and behind.stat().st_ino != inode
    for path, contents in contents_of(here).items():
        assert b"a private place" not in contents and not path.name.startswith("."), path


@pytest.mark.parametrize("name", [name for name in COMMANDS if not name.startswith("tune")])
def test_a_command_reports_a_full_disk_and_loses_nothing(name, here):
    arguments, written, _ = COMMANDS[name]
    existing(written)
    before = contents_of(here)
    assert "cannot write" in run(arguments, 2, preexec_fn=fill_disk).stderr
    assert contents_of(here) == before


@each_command
def test_a_command_that_fails_writes_nothing(name, here):
    arguments, written, _ = COMMANDS[name]
    for damaged in ("m.pt2", "new.json"):
        Path(damaged).write_text("damaged")
    existing(written)
    before = contents_of(here)
    done = subprocess.run(["pumice", *arguments.split()], capture_output=True)
    assert done.returncode != 0
    assert contents_of(here) == before


@pytest.mark.parametrize(
    ("name", "read"), [(name, read) for name in COMMANDS for read in COMMANDS[name][2].split()]
)
def test_a_command_never_writes_over_its_input(name, read, here):
    arguments, written, _ = COMMANDS[name]
    Path(written).unlink(missing_ok=True)
    Path(written).symlink_to(here / read)
    before = contents_of(here)
    assert "which this command reads" in run(arguments, 2).stderr
    assert contents_of(here) == before


def test_nor_over_weights_or_another_output(here):
    shutil.copytree(Path(__file__).parents[1] / "pte/external", here, dirs_exist_ok=True)
    before = contents_of(here)
    assert "reads" in run("plan kernels.pte --html _default_external_constant.ptd", 2).stderr
    assert "reads" in run("bench m.pt2 -i x=x.npy --history ./x.npy", 2).stderr
    assert "both" in run("compare old.json new.json --csv f --markdown out/../f", 2).stderr
    assert "both" in run("bench s.toml -o h.jsonl --history h.jsonl", 2).stderr
    assert contents_of(here) == before


def test_a_folder_holds_the_files_of_one_model(here):
    for name in ("output_1.npy", "output_1.npy.bak", "900.comp", "900.spv", "mine.comp"):
        existing(f"out/{name}")
    run(COMMANDS["run -o"][0])
    run(COMMANDS["plan --shaders"][0])
    left = {path.name for path in Path("out").iterdir() if path.read_bytes() == b"precious"}
    assert left == {"output_1.npy.bak", "mine.comp"}


def test_outputs_are_replaced_together(here):
    x = torch.ones(4)
    np.save("x.npy", x.numpy())
    shutil.copy(save(lambda x: (x + 1, x.repeat(1000)), (x,)), "m.pt2")
    existing("out/output_0.npy")
    before = contents_of(here)
    run(COMMANDS["run -o"][0], 2, preexec_fn=lambda: fill_disk(1000))
    assert contents_of(here) == before


def test_a_page_may_go_into_the_folder_that_is_made_for_shaders(here):
    run("plan m.pt2 --target t.json --shaders new --html new/plan.html")
    assert {"0.comp", "plan.html"} <= set(os.listdir("new"))


def test_an_access_list_is_kept(here):
    unnamed, name = 2**32 - 1, "system.posix_acl_access"
    # The owner and user 1234 may read and write, and the group may not.
    entries = [(1, 6, unnamed), (2, 6, 1234), (4, 0, unnamed), (16, 6, unnamed), (32, 0, unnamed)]
    wanted = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    os.setxattr(existing("f"), name, wanted)
    run(COMMANDS["plan --html"][0])
    assert os.getxattr("f", name) == wanted and "</html>" in Path("f").read_text()


def test_the_error_of_a_model_names_no_folder(here):
    Path("s.toml").write_text(SUITE + '[models.gone]\nfile = "gone.pt2"\n')
    run(f"bench '{here}/s.toml' {COUNTED} -o f --history g", 1)
    for name in "fg":
        assert "open gone.pt2" in Path(name).read_text() and "private" not in Path(name).read_text()


def test_an_append_is_whole_or_absent(here):
    before = contents_of(here)
    room = Path("h.jsonl").stat().st_size + 20
    run("history h.jsonl --add new.json", 2, preexec_fn=lambda: fill_disk(room))
    assert contents_of(here) == before


@pytest.mark.parametrize(
    "arguments",
    [
        "--help",
        "devices --json",
        f"run m.pt2 -i x.npy {ON_CPU}",
        f"check m.pt2 {ON_GPU}",
        # With -o, run and pack print nothing there.
        *(line for line, _, _ in COMMANDS.values() if not line.startswith(("run", "pack"))),
    ],
)
def test_a_full_standard_output_is_an_error(arguments, here):
    with open("/dev/full", "w") as full:
        assert "No space left" in run(arguments, 2, stdout=full).stderr


def test_pipes_and_devices_are_written_as_they_are(here):
    with existing("log").open("a") as log:
        run("history h.jsonl --html /dev/stdout", stdout=log)
    assert re.fullmatch(r"(?s)precious.*</html>\n", Path("log").read_text())
    os.mkfifo("pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append(Path("pipe").read_text()))
    reader.start()
    run("history h.jsonl --html pipe")
    reader.join()
    assert "</html>" in received[0] and Path("pipe").is_fifo()
    assert "No space left" in run("history h.jsonl --html /dev/full", 2).stderr


def test_a_damaged_tuning_file_is_replaced_only_in_the_cache(here, monkeypatch):
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(here))
    for name in ("tuning.json", "u.json"):
        Path(name).write_text("")
    run(f"tune m.pt2 --budget 0 {ON_GPU}")
    assert '"format_version": 1' in Path("tuning.json").read_text()
    assert "not a tuning file" in run(COMMANDS["tune --tuning"][0], 2).stderr


class Commented(torch.nn.Linear):
    def forward(self, x, token="a trade secret"):
        y = super().forward(x)  # a trade secret
        return torch.cond(y.sum() > 0, lambda y: y + 1, lambda y: y - 1, (y,))  # a trade secret


def compile_to(path):
    return pumice.compile(Commented(64, 64), (torch.ones(64),), save=path, **CPU)


FUNCTIONS = {
    "compile": compile_to,
    "llm.export": lambda path: llm.export(new_module("llama"), path, context_length=8),
}
each_function = pytest.mark.parametrize("write", FUNCTIONS.values(), ids=FUNCTIONS)


def assert_gives_nothing_away(contents):
    for secret in ("trade secret", "super().forward", "site-packages", Path(__file__).parent):
        assert str(secret).encode() not in contents
    assert not re.search(rb'File \\"/', contents)


@each_function
def test_a_function_keeps_the_mode_and_the_link_and_no_source(write, tmp_path):
    behind = existing(tmp_path / "behind")
    behind.chmod(0o600)
    (tmp_path / "link").symlink_to(behind)
    write(tmp_path / "link")
    assert mode_of(behind) == 0o600 and len(os.listdir(tmp_path)) == 2
    assert zipfile.is_zipfile(behind)
    assert_gives_nothing_away(behind.read_bytes())
    sources = {op["source"] for op in pumice.plan(behind, **CPU).to_dict()["ops"]}
    assert any(re.fullmatch(r"(test_rule_writing|modeling_llama)\.py:\d+", s) for s in sources)


@each_function
@pytest.mark.parametrize("room", [8, 10_000])
def test_a_function_reports_a_full_disk_and_loses_nothing(write, room, tmp_path):
    path = existing(tmp_path / "model.pt2")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    fill_disk(room)
    try:
        with pytest.raises(pumice.Error, match=r"cannot write .*model\.pt2: File too large"):
            write(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents_of(tmp_path) == {path: b"precious"}


@each_function
def test_a_function_writes_to_pipes_and_devices(write, tmp_path):
    write("/dev/null")
    with existing(tmp_path / "log").open("ab") as log:
        write(f"/dev/fd/{log.fileno()}")
    assert (tmp_path / "log").read_bytes().startswith(b"preciousPK")
    os.mkfifo(tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        received = pool.submit((tmp_path / "pipe").read_bytes)
        write(tmp_path / "pipe")
        assert pumice.plan(received.result(), **CPU).to_dict()["ops"]


def test_a_model_that_does_not_load_is_not_saved(tmp_path):
    path = existing(tmp_path / "model.pt2")
    with pytest.raises(pumice.Error, match=r"model\.pt2 has ops that would run on the CPU"):
        pumice.compile(
            lambda x: x.sin(),
            torch.ones(2),
            save=path,
            **MIXED,
            compute_units="gpu_only",
            operator_blocklist="aten.sin",
        )
    assert contents_of(tmp_path) == {path: b"precious"}


def test_a_process_that_is_killed_leaves_nothing(tmp_path, monkeypatch):
    path = existing(tmp_path / "model.pt2")
    monkeypatch.setattr(_compile, "Model", lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))
    if (child := os.fork()) == 0:
        try:
            compile_to(path)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert contents_of(tmp_path) == {path: b"precious"}


def test_a_pickle_gives_nothing_away(here):
    program = torch.export.export(Commented(4, 4), (torch.ones(4),))
    traces = copy.copy([node.meta.get("stack_trace") for node in program.graph.nodes])
    for model in (compile_to(None), compile_to(here / "f"), pumice.compile(program, **CPU)):
        assert_gives_nothing_away(pickle.dumps(model))
        assert b"a private place" not in pickle.dumps(model)
    assert traces == [node.meta.get("stack_trace") for node in program.graph.nodes]
    assert b"a private place" not in pickle.dumps(pumice.load(here / "m.pt2", **CPU))


def test_caches_are_private(here, monkeypatch):
    cache = here / "new/cache"
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(cache))
    run(f"tune m.pt2 --budget 0 {ON_GPU}")
    (cache / "llm").mkdir(0o755)
    exported = llm.load(saved("gpt2")[1], **CPU).path
    assert {cache / "tuning.json", cache / "shaders", exported} <= set(cache.rglob("*"))
    for path in [cache, *cache.rglob("*")]:
        assert mode_of(path) == (0o700 if path.is_dir() else 0o600), path
    assert_gives_nothing_away(exported.read_bytes())


def test_a_python_command_reports_a_full_standard_output():
    arguments = [sys.executable, "-m", "pumice.llm", saved("gpt2")[1], "a", *ON_CPU.split()]
    with open("/dev/full", "w") as full:
        done = subprocess.run(arguments, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2 and done.stderr.endswith("No space left on device\n")
