"""What holds of the source as a whole, so that a new place cannot go round a mechanism."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def product_files(*patterns):
    folders = ["include", "python", "src", "tools"]
    return [path for folder in folders for each in patterns for path in (ROOT / folder).rglob(each)]


def having(pattern, paths):
    found = [path for path in paths if re.search(pattern, path.read_text())]
    return {path.relative_to(ROOT).as_posix() for path in found}


def test_the_operating_system_is_called_from_one_folder():
    headers = r"sys/\w+|dlfcn|fcntl|fnmatch|poll|pthread|sched|signal|spawn|strings|unistd"
    calls = rf"<({headers})\.h>|<csignal>|getenv\(|\"/proc/"
    found = having(calls, product_files("*.cpp", "*.h"))
    assert {Path(name).parent.as_posix() for name in found} == {"src/base/os"}


def test_no_file_is_mapped():
    assert not having(r"\bmmap\b", product_files("*.cpp", "*.h", "*.py"))


def test_one_routine_writes_every_file():
    in_cpp = r"ofstream|\bfopen\(|O_CREAT|\brename\(|copy_file"
    assert having(in_cpp, product_files("*.cpp", "*.h")) == {"src/base/os/output_file.cpp"}
    in_python = r"write_(text|bytes)\(|\bopen\(.*\"[wax]\+?b?\"[,)]|os\.(replace|rename)\("
    assert having(in_python, product_files("*.py")) == {
        "python/pumice/_files.py",
        "python/pumice/backend/_pt2.py",  # an entry of an archive that is open already
    }


def test_the_installed_library_is_asked_for_every_public_function():
    program = (ROOT / "tests/installed/every_function.cpp").read_text()
    checked = []
    for header in (ROOT / "include/pumice").glob("*.h"):
        public = re.sub(r"(?s) private:.*?\n};", "", re.sub(r"//.*", "", header.read_text()))
        for name in re.findall(r"(?m)^ *(?:[\w:<>]+[&*]? )*(\w+)\(", public):
            assert re.search(rf"\b{name}(<\w+>| \w+)?\(", program), f"{header.name}: {name}"
            checked.append(name)
    assert {"Model", "html", "devices_json", "to_host", "data"} <= set(checked)
