"""Plants one fault at a time in each kernel template, and checks that a test notices.

Run it as `./dev exec python tests/plant_faults.py`. The templates are text inside the extension
module and the tool that runs tiles, so each fault is patched into copies and nothing is rebuilt.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pumice

TESTS = Path(__file__).parent / "python"
TEMPLATES = Path(__file__).parents[1] / "src/kernels"

PRODUCTS = "test_products.py::test_products"
IN_REGISTERS = "test_products.py::test_attention_in_registers[37-70-16-72-bias]"
OVERFLOW = "test_half_precision.py::test_an_operand_beyond_half_moves_its_product_to_float32"

# The template, a test that runs it, and a text with a wrong one that still compiles.
FAULTS = [
    ("matmul", f"{PRODUCTS}[staged]", "first_row + line_at(load)", "first_row * line_at(load)"),
    ("matmul_fragments", f"{PRODUCTS}[fragments]", "2 + (n) % 2]", "2 + (n) % 1]"),
    ("fragments", f"{PRODUCTS}[fragments]", "b.zw, multiply_add", "b.xy, multiply_add"),
    (
        "matmul_registers",
        "test_tiles.py::test_products_in_registers",
        "fma(a[i].w, b.w",
        "fma(a[i].w, b.x",
    ),
    (
        "matrix_vector",
        "test_low_bit_weights.py::test_one_row_at_a_time[4-32]",
        "step + alone * base",
        "step - alone * base",
    ),
    (
        "attention",
        "test_products.py::test_written_out_attention_is_one_kernel[bias]",
        "score += bias",
        "score -= bias",
    ),
    ("attention_fragments", IN_REGISTERS, "merged += scale", "merged -= scale"),
    ("attention_weights", IN_REGISTERS, "two.x + two.y", "two.x + two.x"),
    (
        "attention_keys",
        "test_products.py::test_attention_over_a_cache_stops_at_its_mask[staged]",
        "end = min(end, reach.y)",
        "end = max(end, reach.y)",
    ),
    (
        "attention_keys",
        "test_long_attention.py",
        "sums * weights.x + part",
        "sums * weights.y + part",
    ),
    (
        "attention_long",
        "test_tiles.py -k shares_keys",
        "(j ^ item >> 3 & 1)",
        "(j ^ item >> 3 & 0)",
    ),
    ("recurrence", "test_recurrent.py", "min(step + 1, ROWS - 2)", "min(step + 0, ROWS - 2)"),
    ("scan", "test_ops.py -k long_rows", "thread - distance *", "thread + distance *"),
    ("ordering", "test_ops.py -k sort", "op_less(a, b) : first", "op_less(b, a) : first"),
    ("sort", "test_ops.py -k sort", "2 * run - 1", "2 * run - 2"),
    ("merge", "test_long_rows.py -k stable", "place += low - start", "place  = low - start"),
    ("radix", "test_long_rows.py -k each_byte", "before == all - 1", "before == all * 0"),
    ("search", "test_long_rows.py -k searches", "!RIGHT", " RIGHT"),
    ("overflow", f"{OVERFLOW}[large_activation]", "least = min(least", "least = max(least"),
    (
        "wide_integers",
        "test_size_fallbacks.py::test_arithmetic_on_python_integers_does_not_wrap",
        "whole = op_div(a, b)",
        "whole = op_rem(a, b)",
    ),
]


def passes(test, package):
    environment = {**os.environ, "PYTHONPATH": str(package.parent)}
    environment["PATH"] = f"{package.parent}{os.pathsep}{os.environ['PATH']}"
    command = [sys.executable, "-m", "pytest", "-x", *test.split()]
    done = subprocess.run(command, cwd=TESTS, env=environment, capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stdout
    return done.returncode == 0


def main():
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        package = Path(folder) / "pumice"
        shutil.copytree(Path(pumice.__file__).parent, package, ignore=shutil.ignore_patterns("bin"))
        (module,) = package.glob("_core*.so")
        tool = Path(shutil.copy(shutil.which("pumice_run_tiles"), folder))
        originals = {file: file.read_bytes() for file in (module, tool)}
        for name, test, right, wrong in FAULTS:
            if sys.argv[1:] and name not in sys.argv[1:]:
                continue
            text = next(TEMPLATES.rglob(f"{name}.glsl")).read_text()
            assert text.count(right) == 1 and len(wrong) == len(right)
            assert all(text.encode() in original for original in originals.values())
            for kind, planted in (("wrong result", wrong), ("bad syntax", "@" + right[1:])):
                faulty = text.replace(right, planted).encode()
                for file, original in originals.items():
                    file.write_bytes(original.replace(text.encode(), faulty))
                is_missed = passes(test, package)
                missed += is_missed
                print(
                    f"{name}, {kind}: {'MISSED' if is_missed else 'noticed'} by {test}", flush=True
                )
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
