"""The Windows build under Wine. platforms/windows runs this."""

import json
import os
import shutil
import subprocess
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

ROOT = Path(__file__).parents[2]
INSTALLED = Path(os.environ["PUMICE_INSTALLED"])
COMMAND = INSTALLED / "bin/pumice.exe"
DIGITS, DIGIT = ROOT / "examples/digits.pt2", ROOT / "examples/digit.npy"
GPU = ("--device", "llvmpipe", "--compute-units", "gpu_only")
CPU = ("--device", "cpu")
QUICK = ("--seconds", "0.02", "--processes", "3")


def on_windows(word):
    return "Z:" + str(word).replace("/", "\\") if isinstance(word, Path) else word


def wine(*words, status=0, **variables):
    environment = os.environ | {name: on_windows(value) for name, value in variables.items()}
    command = ["wine", *map(on_windows, words)]
    done = subprocess.run(
        command, input="", capture_output=True, text=True, env=environment, timeout=180
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def pumice(*words, **more):
    return wine(COMMAND, *words, **more)


def python(*words, **more):
    program = Path(os.environ["PUMICE_WINDOWS_PYTHON"])
    return wine(program, *words, PYTHONPATH=INSTALLED / "python", PYTHONIOENCODING="utf-8", **more)


def script(text, *words):
    start = "import sys, pickle, numpy as np, pumice\nfrom pathlib import Path\n"
    return python("-c", start + textwrap.dedent(text), *words)


@pytest.fixture(scope="module", autouse=True)
def one_server(tmp_path_factory):
    os.environ["PUMICE_CACHE_DIR"] = on_windows(tmp_path_factory.mktemp("cache") / "一時 保存")
    subprocess.run(["wineserver", "--persistent"], check=True)
    # Wine's services would otherwise inherit the first test's pipes, and keep them open.
    subprocess.run(["wine", "wineboot"], stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT)
    yield
    subprocess.run(["wineserver", "--kill"], check=True)  # only that of WINEPREFIX


@pytest.fixture
def folder(tmp_path, monkeypatch):
    path = tmp_path / "作業 フォルダ"
    path.mkdir()
    monkeypatch.chdir(path)
    return path


@pytest.mark.parametrize("device", [GPU, CPU], ids=["vulkan", "cpu"])
@pytest.mark.parametrize("name", ["resnet", "bert"])
def test_the_command_matches_pytorch(cases, name, device, folder):
    case = cases[name]
    pumice("run", case.model, "-i", case.input, "-o", "出力 先", *device)
    (output,) = (folder / "出力 先").iterdir()
    case.assert_gave(output)


@pytest.mark.parametrize("kind", ["png", "jpg"])
def test_images_and_labels(folder, kind):
    pixels = np.load(DIGIT).squeeze()
    Image.fromarray((255 * pixels).astype(np.uint8)).save(folder / f"数字.{kind}", quality=100)
    (folder / "名前.txt").write_bytes("\r\n".join("零一二三四五六七八九").encode())
    best = "零一二三四五六七八九"[int(np.load(scores_of_digit(folder)).argmax())]
    said = pumice("run", DIGITS, "-i", f"数字.{kind}", "--labels", "名前.txt", *CPU).stdout
    assert next(letter for letter in said if letter in "零一二三四五六七八九") == best
    (folder / f"壊れた.{kind}").write_bytes((folder / f"数字.{kind}").read_bytes()[:60])
    assert "壊れた" in pumice("run", DIGITS, "-i", f"壊れた.{kind}", *CPU, status=2).stderr


def scores_of_digit(folder):
    """From this system's build."""
    subprocess.run(
        ["pumice", "run", DIGITS, "-i", DIGIT, "-o", folder / "native", *CPU], check=True
    )
    return next((folder / "native").iterdir())


def test_the_cache_is_in_the_users_folder_and_is_read_again(folder):
    users = Path(os.environ["WINEPREFIX"]) / "drive_c/users"
    for old in users.glob("*/AppData/Local/pumice"):
        shutil.rmtree(old)

    def entries_after_a_run():
        pumice("run", DIGITS, "-i", DIGIT, *GPU, PUMICE_CACHE_DIR="")
        paths = users.glob("*/AppData/Local/pumice/shaders/*")
        return {path: path.stat().st_mtime_ns for path in paths}

    first = entries_after_a_run()
    assert first and {path.suffix for path in first} == {".bin"}
    assert entries_after_a_run() == first
    damaged = next(iter(first))
    damaged.write_bytes(b"damaged")
    assert entries_after_a_run().keys() == first.keys() and damaged.stat().st_size > 100
    pumice("run", DIGITS, "-i", DIGIT, *GPU, PUMICE_CACHE_DIR=folder / "別の 場所")
    assert len(list(folder.glob("別の 場所/shaders/*.bin"))) == len(first)


def test_bench_compare_and_history(folder):
    shutil.copy(DIGITS, "数字 模型.pt2")
    # Each process of `bench` must get these quotes and backslashes as they are.
    awkward = ("--module-path-blocklist", 'a "b\\" c\\\\')
    bench = ("bench", folder / "数字 模型.pt2", *QUICK, *awkward, "--history", "履歴 1.jsonl")
    pumice(*bench, "--device", "llvmpipe", "-o", "基準.json")
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: pumice(*bench, *CPU, "-o", name), ["a.json", "b.json"]))

    model = json.loads((folder / "基準.json").read_text())
    assert model["name"] == "数字 模型" and "llvmpipe" in model["device"]["name"]
    assert model["options"]["module_path_blocklist"] == [awkward[1]]
    history = (folder / "履歴 1.jsonl").read_text()
    files = [json.loads(line)["models"][0]["file"] for line in history.splitlines()]
    assert files == ["数字 模型.pt2"] * 3 and "作業" not in history
    assert "数字 模型" in pumice("history", "履歴 1.jsonl", "--html", "推移.html").stdout
    assert "数字 模型" in (folder / "推移.html").read_text()
    assert "数字 模型" in pumice("compare", "基準.json", "基準.json").stdout
    assert not list(folder.glob(".*"))


def test_every_other_flag_that_names_a_file(folder):
    shutil.copy(DIGITS, model := "模型.pt2")
    shutil.copy(DIGIT, "入力.npy")
    shutil.move(scores_of_digit(folder), "答え.npy")
    Path("装置.json").write_text(pumice("devices", "--json").stdout)
    pumice("plan", model, "--target", "装置.json", "--shaders", "影", "--dump-ir", "中間")
    pumice("plan", model, *CPU, "--html", "計画.html")
    pumice("check", model, *GPU, "-i", "入力.npy", "--expected", "答え.npy")
    pumice("profile", model, *CPU, "--seconds", "0.02", "--csv", "表.csv", "--trace", "跡.json")
    tuned = pumice("tune", model, *GPU, "--budget", "0", "--tuning", "調整.json")
    assert "調整.json" in tuned.stdout

    suite = Path("影/一式.toml")
    files = 'file = "../模型.pt2"\ninputs = ["../入力.npy"]\noutputs = ["../答え.npy"]'
    suite.write_text(f"[models.digits]\n{files}\nexpected.llvmpipe.dispatches = 999\n")
    pumice("bench", str(suite), "--device", "llvmpipe", *QUICK, "--accept", "-o", "結果.json")
    assert "dispatches = 4" in suite.read_text()
    pumice(
        "compare", "基準.json", "結果.json", "--accept", "--csv", "差.csv", "--markdown", "差.md"
    )
    pumice("history", "履歴.jsonl", "--add", "結果.json")
    made = "影/0.spv 中間/000-source.txt 計画.html 表.csv 跡.json 基準.json 差.csv 差.md 履歴.jsonl"
    assert [name for name in made.split() if not Path(name).exists()] == []


def test_bench_ends_a_process_that_takes_too_long(folder):
    done = pumice("bench", DIGITS, *CPU, "--seconds", "600", "--timeout", "1", status=1)
    assert "timed out after 1 s" in done.stdout + done.stderr
    assert (
        "which 無い.exe is not" in pumice("bench", DIGITS, "--against", "無い.exe", status=2).stderr
    )


def test_bad_paths_get_clear_errors_and_lose_nothing(folder):
    assert "cannot open 無い.pt2: File not found" in pumice("plan", "無い.pt2", status=2).stderr
    assert "it is not a file" in pumice("plan", folder, status=2).stderr
    plan = ("plan", DIGITS, *CPU, "--html")
    assert "it is a folder" in pumice(*plan, folder, status=2).stderr
    assert "cannot write 無い\\a.html" in pumice(*plan, "無い\\a.html", status=2).stderr
    assert "cannot write a<b.html" in pumice(*plan, "a<b.html", status=2).stderr
    shutil.copy(DIGITS, "Model.pt2")
    same = pumice("plan", "Model.pt2", *CPU, "--html", ".\\MODEL.PT2", status=2)
    assert "would replace" in same.stderr
    pumice(*plan, "NUL")
    assert os.listdir() == ["Model.pt2"] and Path("Model.pt2").read_bytes() == DIGITS.read_bytes()


def test_weights_beside_an_executorch_file(folder):
    shutil.copytree(ROOT / "tests/pte/external", "重み")
    pumice("check", "重み\\vulkan.pte", *GPU)


def test_no_wake_up_is_lost():
    wine(INSTALLED / "bin/wake_threads.exe")


def test_programs_link_the_dll():
    assert "a 1, says" in wine(INSTALLED / "bin/classify_in_c.exe", DIGITS).stdout
    wine(INSTALLED / "bin/every_function.exe", DIGITS)


@pytest.mark.parametrize("device", ["llvmpipe", "cpu"])
def test_python_matches_pytorch(cases, device, folder):
    for case in cases.values():
        said = script(
            """
            model = pumice.load(sys.argv[1], device=sys.argv[3])
            np.save("結果.npy", pickle.loads(pickle.dumps(model))(np.load(sys.argv[2])))
            print(model.device)
            """,
            case.model,
            case.input,
            device,
        )
        assert device in said.stdout
        case.assert_gave(folder / "結果.npy")


def test_python_files_and_errors(folder):
    shutil.copy(DIGITS, "数字.pt2")
    said = script(
        """
        from pumice import _files

        x = np.load(sys.argv[1])
        model = pumice.load("数字.pt2", device="cpu")
        y, contents = model(x), Path("数字.pt2").read_bytes()

        # A file that is in use is replaced whole, or not at all.
        try:
            with _files.writing("数字.pt2") as file:
                file.write(b"half")
                raise KeyError
        except KeyError:
            assert Path("数字.pt2").read_bytes() == contents
        with _files.writing("数字.pt2") as file:
            file.write(b"new\\n")
        assert Path("数字.pt2").read_bytes() == b"new\\n"
        assert (pickle.loads(pickle.dumps(model))(x) == y).all()

        # As `compile` does.
        for place in (_files.scratch(), _files.writing("保存.pt2")):
            with place as file:
                file.write(contents)
                made = pumice.Model(_files.source_of(file, "graph"), device="cpu")
            assert (pickle.loads(pickle.dumps(made))(x) == y).all()

        import threading
        thread = threading.Thread(target=lambda: print("thread", (model(x) == y).all()))
        thread.start(), thread.join()
        try:
            pumice.load("無い.pt2")
        except pumice.Error as error:
            print(error)
        """,
        DIGIT,
    )
    assert "thread True" in said.stdout and "cannot open 無い.pt2" in said.stdout
    assert sorted(os.listdir()) == ["保存.pt2", "数字.pt2"]


def test_python_passes_on_the_commands_arguments_and_status():
    assert (
        "cannot open 無い 物.pt2" in python("-m", "pumice", "plan", "無い 物.pt2", status=2).stderr
    )
