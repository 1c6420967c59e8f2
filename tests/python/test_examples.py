"""The examples fetch pretrained weights, so the default run has only the quickest."""

import os
import subprocess
import sys

import pytest
from support import EXAMPLES

EXPECTED = {"classify_image.py": "cat"}
if "PUMICE_TEST_FULL" in os.environ:
    EXPECTED["embed_sentences.py"] = "Pumice is a volcanic rock"


@pytest.mark.parametrize("name", EXPECTED)
def test_example(name):
    printed = subprocess.check_output([sys.executable, EXAMPLES / name], text=True)
    assert EXPECTED[name] in printed.splitlines()[1]
