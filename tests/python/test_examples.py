"""The examples fetch pretrained weights, so the default run has only the quickest."""

import os
import subprocess
import sys

import pytest
from support import DEVICE, EXAMPLES

EXPECTED = {"classify_image.py": ([], "cat")}
if "PUMICE_TEST_FULL" in os.environ:
    EXPECTED |= {
        "embed_sentences.py": ([], "Pumice is a volcanic rock"),
        "find_bad_layer.py": ([str(DEVICE["index"])], "encoder.block.6.layer.1"),
    }


@pytest.mark.parametrize("name", EXPECTED)
def test_example(name):
    arguments, second_line = EXPECTED[name]
    printed = subprocess.check_output([sys.executable, EXAMPLES / name, *arguments], text=True)
    assert second_line in printed.splitlines()[1]
