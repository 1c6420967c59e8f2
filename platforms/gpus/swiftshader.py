"""Runs tests on SwiftShader, a second driver that executes shaders.

It has subgroups of 4, and neither narrow storage nor matrix units. Arguments go to pytest, in place
of the op tests. The exit status is pytest's, or 77 if the driver cannot be fetched.
"""

import os
import sys

from . import debian

OP_TESTS = [
    "test_ops.py::test_op",
    "test_arithmetic.py::test_halves_are_rounded_to_nearest_even",
    "test_fusion.py::test_attention_with_masked_rows_and_a_head_too_wide_for_its_template",
]


def main(arguments: list[str]) -> None:
    if arguments in (["-h"], ["--help"]):
        print(f"usage: platforms/swiftshader [PYTEST_ARGUMENT...]\n\n{__doc__}", end="")
        return
    tree = debian.unpack("swiftshader", "bookworm", ["chromium-common"], alone=True)
    # With no other driver to be seen, the tests cannot pass on one.
    os.environ.pop("VK_ADD_DRIVER_FILES", None)
    os.environ["VK_DRIVER_FILES"] = str(tree.path / "usr/lib/chromium/vk_swiftshader_icd.json")
    tests = arguments or [str(debian.ROOT / "tests/python" / test) for test in OP_TESTS]
    os.execvp("pytest", ["pytest", *tests])


if __name__ == "__main__":
    main(sys.argv[1:])
