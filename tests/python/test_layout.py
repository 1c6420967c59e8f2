"""What holds of the source as a whole, so that a new place cannot go round a mechanism."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# What each folder of src/ may include: these, all that these may, and the public headers.
# tools/ and python/ may include anything.
MAY_USE = {
    "base": [],
    "ir": ["base"],
    "device": ["base"],
    "frontends": ["ir"],
    "ops": ["ir"],
    "kernels": ["ir", "device"],
    "backends/cpu": ["ir"],
    "backends/vulkan": ["device"],
    "compiler": ["ops", "kernels", "backends/cpu"],
    "runtime": ["frontends", "compiler", "backends/vulkan"],
    "reports": ["runtime"],
    "api": ["reports"],
}
# These only compute, so that a plan is the same on any machine.
PURE = ["ir", "ops", "kernels", "compiler"]


def product_files(*patterns):
    folders = ["include", "python", "src", "tools"]
    return [path for folder in folders for each in patterns for path in (ROOT / folder).rglob(each)]


def having(pattern, paths):
    found = [path for path in paths if re.search(pattern, path.read_text())]
    return {path.relative_to(ROOT).as_posix() for path in found}


def sources_in(folder):
    paths = [path for path in (ROOT / folder).rglob("*") if path.suffix in (".cpp", ".h")]
    assert paths, folder
    return paths


def includes_in(folder):
    """Pairs of a file and a header that it includes."""
    return {
        (path.relative_to(ROOT).as_posix(), header)
        for path in sources_in(folder)
        for header in re.findall(r'(?m)^\s*#\s*include\s*["<](.+?)[">]', path.read_text())
    }


def is_private(header):
    """Whether it is the project's, and neither public nor generated."""
    return ".." in header or any((ROOT / base / header).is_file() for base in (".", "src"))


def usable_by(folder):
    return {folder}.union(*map(usable_by, MAY_USE[folder]))


def test_every_source_is_in_a_folder_of_the_table():
    listed = {path for folder in MAY_USE for path in sources_in(f"src/{folder}")}
    assert set(sources_in("src")) == listed


@pytest.mark.parametrize("folder", MAY_USE)
def test_a_folder_includes_only_what_it_may_use(folder):
    allowed = tuple(f"{each}/" for each in usable_by(folder))
    assert not {
        (file, header)
        for file, header in includes_in(f"src/{folder}")
        if is_private(header) and (".." in header or not header.startswith(allowed))
    }


def test_public_headers_include_nothing_private():
    assert not {(file, header) for file, header in includes_in("include") if is_private(header)}


@pytest.mark.parametrize("folder", PURE)
def test_the_compiler_includes_neither_the_operating_system_nor_vulkan(folder):
    found = {
        (file, header)
        for file, header in includes_in(f"src/{folder}")
        if re.match(r"base/os/|vulkan/|volk|vk_|glslang/|fstream", header)
    }
    assert not found


def test_a_template_is_named_only_in_its_folder_and_in_the_list():
    the_list = ROOT / "src/kernels/templates.cpp"
    templates = re.findall(r"(?m)^const Template& (\w+)_template\(\);", the_list.read_text())
    assert {"rows", "matmul", "sort"} <= set(templates)
    found = set()
    for template in templates:
        own = sources_in(f"src/kernels/{template}")
        text = "".join(path.read_text() for path in own)
        (name,) = re.findall(r'name\(\) const override { return "(.+?)"', text)
        # A bare "rows" or "matmul" may be a field or a primitive, so only comparisons count.
        naming = rf'\b{template}_template\b|kernels/{template}/|([=!]= |_with\()"{name}[" ]'
        others = set(product_files("*.cpp", "*.h")) - {the_list, *own}
        found |= {(template, file) for file in having(naming, others)}
    # The schedule has kernels of its own, such as copies of state, which belong to no group.
    builders = ("build_kernels.cpp", "write_in_place.cpp")
    assert found <= {("rows", f"src/compiler/schedule/{name}") for name in builders}


def test_the_operating_system_is_called_from_one_folder():
    headers = r"sys/\w+|dlfcn|fcntl|fnmatch|poll|pthread|sched|signal|spawn|strings|unistd|windows"
    calls = rf"<({headers})\.h>|<csignal>|getenv\(|\"/proc/"
    found = having(calls, product_files("*.cpp", "*.h"))
    assert {Path(name).parent.as_posix() for name in found} == {
        "src/base/os/posix",
        "src/base/os/windows",
    }


def test_no_file_is_mapped():
    assert not having(r"\bmmap\b", product_files("*.cpp", "*.h", "*.py"))


def test_one_routine_writes_every_file():
    in_cpp = r"ofstream|\bfopen\(|O_CREAT|CREATE_(NEW|ALWAYS)|\brename\(|copy_file"
    assert having(in_cpp, product_files("*.cpp", "*.h")) == {
        "src/base/os/posix/output_file.cpp",
        "src/base/os/windows/output_file.cpp",
    }
    in_python = r"write_(text|bytes)\(|\bopen\(.*\"[wax]\+?b?\"[,)]|os\.(replace|rename)\("
    assert having(in_python, product_files("*.py")) == {"python/pumice/_files.py"}


C_HEADER = ROOT / "include/pumice/c_api.h"
CPP_HEADERS = sorted(set(C_HEADER.parent.glob("*.h")) - {C_HEADER})
C_FUNCTIONS = set(re.findall(r"(?m)^[\w *]+ (pumice_\w+)\(", C_HEADER.read_text()))


def test_the_library_exports_the_public_headers_and_nothing_else():
    library = Path(shutil.which("pumice")).parents[1] / "src/libpumice.so"
    listing = ["nm", "--dynamic", "--defined-only", "--demangle", "--just-symbols", library]
    symbols = set(subprocess.check_output(listing, text=True).splitlines())
    assert len(C_FUNCTIONS) > 30 and symbols >= C_FUNCTIONS
    public = "".join(header.read_text() for header in CPP_HEADERS)
    for symbol in symbols - C_FUNCTIONS:
        name = re.match(r"(?:typeinfo (?:name )?for |vtable for )?pumice::(\w+)", symbol)
        assert name and re.search(rf"class \w+ {name[1]}\b[^;]*\{{| {name[1]}\(", public), symbol


def test_every_function_of_the_c_api_is_called_by_a_test():
    tests = "".join(path.read_text() for path in sources_in("tests/cpp"))
    assert not {name for name in C_FUNCTIONS if not re.search(rf"\b{name}\b", tests)}


def test_the_installed_library_is_asked_for_every_public_function():
    program = (ROOT / "tests/installed/every_function.cpp").read_text()
    checked = []
    for header in CPP_HEADERS:
        public = re.sub(r"(?s) private:.*?\n};", "", re.sub(r"//.*", "", header.read_text()))
        for name in re.findall(r"(?m)^ *(?:[\w:<>]+[&*]? )*(\w+)\(", public):
            assert re.search(rf"\b{name}(<\w+>| \w+)?\(", program), f"{header.name}: {name}"
            checked.append(name)
    assert {"Model", "html", "devices_json", "to_host", "data"} <= set(checked)
