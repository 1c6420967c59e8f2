"""What would build or run here, and not with MSVC or on another system."""

import ast
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from test_layout import ROOT, having, product_files

SYSTEM_FILES = {"include/pumice/export.h", "src/base/os/processor.cpp"}


def code_of(path):
    """With no comments or strings."""
    return re.sub(r"""(?s)//[^\n]*|/\*.*?\*/|'\\?.'|"(?:\\.|[^"\\])*\"""", " ", path.read_text())


def portable_sources():
    paths = product_files("*.cpp", "*.h")
    paths = [path for path in paths if path.parent.name not in ("posix", "windows")]
    return [path for path in paths if path.relative_to(ROOT).as_posix() not in SYSTEM_FILES]


@pytest.mark.parametrize(
    "pattern",
    [
        pytest.param(
            # MSVC has the names of AVX too.
            r"\b__(?!_tracy|cplusplus|x86_64__|APPLE__|ANDROID__|VA_|FILE__|LINE__|AVX|m\d)\w+",
            id="gcc",
        ),
        pytest.param(r"#\s*pragma (?!once)|\[\[(gnu|clang)::|\b_Float16|\btypeof\b", id="dialect"),
        pytest.param(r"\b(ssize_t|off_t|u_?int|M_PI\w*|M_SQRT\w+|M_LN\w+|M_E)\b", id="posix"),
        pytest.param(r"\blong\b|\b\d+[uU]?[lL]\b|\b(l(round|rint)|stou?l)\b", id="32-bit long"),
        pytest.param(r"\b[01]\.0?[fF]? / 0(\.0?)?[fF]?\b(?!\.)", id="constant division by zero"),
        pytest.param(r"auto\* \w+ =\s+std::(ranges::|find)", id="iterator as pointer"),
        pytest.param(r"uniform_int_distribution<(u?int8_t|char|bool)", id="narrow distribution"),
        pytest.param(r"std::(jthread|stop_token|cyl_\w+|expint|riemann_zeta)\b", id="apple"),
        # MinGW runs such an object's destructor after freeing it, and the process may never end.
        pytest.param(r"\bthread_local [^*;=]*[;=]", id="an object for each thread"),
    ],
)
def test_no_source_needs_one_compiler(pattern):
    found = {path.name: re.search(pattern, code_of(path)) for path in portable_sources()}
    assert not {name: match[0] for name, match in found.items() if match}


def test_no_path_is_converted_by_the_code_page():
    assert not having(r"\.(generic_)?string\(\)|\bpath\([a-z*]", portable_sources())


def test_embedded_texts_are_within_msvcs_limits():
    for path in product_files("*.glsl", "*.html"):
        text = path.read_bytes()
        assert len(text) < 65535 and max(map(len, text.splitlines())) < 16000, path


def test_the_package_names_nothing_that_windows_lacks():
    lacking = r"""(?x) os\.(register_at_fork|fork|sched_\w+|killpg|setsid|get[ug]id|uname)
        | signal\.(SIG(PIPE|KILL|HUP|ALRM|USR.|CHLD)|alarm|setitimer)
        | import\ (fcntl|resource|pwd)"""

    def unguarded(node):
        if isinstance(node, ast.If | ast.IfExp) and "sys.platform" in ast.unparse(node.test):
            return
        if isinstance(node, ast.Attribute | ast.Import) and re.match(lacking, ast.unparse(node)):
            yield ast.unparse(node)
        for child in ast.iter_child_nodes(node):
            yield from unguarded(child)

    trees = {path.name: ast.parse(path.read_text()) for path in product_files("*.py")}
    assert not {(name, use) for name, tree in trees.items() for use in unguarded(tree)}


def test_a_portability_driver_is_found(tmp_path):
    """The loader hides such a driver, as MoltenVK is, from programs that do not ask for it."""
    listed = os.environ.get("VK_ADD_DRIVER_FILES")
    original = Path(listed or next(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json")))
    manifest = json.loads(original.read_text())
    library = manifest["ICD"]["library_path"]
    manifest["ICD"]["library_path"] = str(original.parent / library) if "/" in library else library
    manifest["ICD"]["is_portability_driver"] = True
    manifest["file_format_version"] = "1.0.1"
    (tmp_path / "driver.json").write_text(json.dumps(manifest))
    environment = os.environ | {"VK_DRIVER_FILES": str(tmp_path / "driver.json")}
    environment.pop("VK_ADD_DRIVER_FILES", None)
    command = [shutil.which("pumice"), "devices"]
    assert "llvmpipe" in subprocess.check_output(command, env=environment, text=True)
