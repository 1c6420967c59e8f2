"""A seeded slice of PyTorch's OpInfo samples. conformance.py runs them all."""

import re
import subprocess
import sys
from pathlib import Path


def test_a_slice_has_no_wrong_answer():
    script = Path(__file__).with_name("conformance.py")
    arguments = [sys.executable, script, "--entries", "40", "--samples", "2"]
    done = subprocess.run(arguments, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    assert float(re.search(r"([\d.]+)% pass$", done.stdout)[1]) >= 90
