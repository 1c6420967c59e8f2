"""Runs PyTorch's own OpInfo samples through Pumice, and compares with eager.

An entry passes if every sample that PyTorch can export matches, with `gpu_only` or after a fallback
whose reason is printed. It is refused if Pumice declines a sample with an error, and wrong if a
result differs or the process crashes or hangs. The exit status is 1 if any entry is wrong.
"""

import argparse
import collections
import contextlib
import copy
import io
import logging
import multiprocessing
import multiprocessing.connection
import random
import re
import shutil
import sys
import time
import types
import unittest
import warnings

import torch
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

# The samples share a module with PyTorch's test harness, which takes only a base class from this.
sys.modules.setdefault("expecttest", types.SimpleNamespace(TestCase=unittest.TestCase))

SECONDS_PER_ENTRY = 600


def name_of(entry):
    return ".".join(filter(None, [entry.name, entry.variant_test_name]))


def deterministic_entries(dtype):
    from torch.testing._internal.common_methods_invocations import op_db

    def is_random(entry):
        code = getattr(entry.op, "__code__", None)
        return getattr(entry, "has_nondeterministic_output", False) or (
            code and "wrapper_set_seed" in code.co_names
        )

    def is_uninitialised(entry):
        return "empty" in entry.name or entry.name in ("resize_", "resize_as_")

    return [
        entry
        for entry in op_db
        if dtype in entry.supported_dtypes("cpu")
        and not is_random(entry)
        and not is_uninitialised(entry)
    ]


def without_signs(name, result):
    """Singular vectors and eigenvectors are not unique, so their product is compared."""
    if name == "linalg.eigh":
        values, vectors = result
        return values, vectors * values.unsqueeze(-2) @ vectors.mT, vectors.mT @ vectors
    u, values, v = result if name == "svd" else (*result[:2], result[2].mT)
    rank = values.shape[-1]
    return values, u[..., :rank] * values.unsqueeze(-2) @ v[..., :rank].mT, u.mT @ u, v.mT @ v


def without_ties(x, result, args, kwargs):
    """Among equal values any position is right, so what lies there is compared."""
    values, positions = result
    if x.dim() == 0:
        return values, positions
    axis = kwargs.get("dim", args[0] if args else -1)
    return values, x.gather(
        axis, positions if positions.dim() == x.dim() else positions.unsqueeze(axis)
    )


def as_function(entry, sample):
    """The sample's tensors become inputs, and the rest is frozen into the function."""
    leaves, nesting = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        args, kwargs = tree_unflatten(
            [given.get(i, leaf) for i, leaf in enumerate(leaves)], nesting
        )
        result = entry.op(*args, **kwargs)
        if entry.name in ("svd", "linalg.svd", "linalg.eigh"):
            return without_signs(entry.name, result)
        if entry.name in ("mode", "kthvalue", "topk"):
            return without_ties(args[0], result, args[1 if entry.name == "mode" else 2 :], kwargs)
        return tuple(result) if isinstance(result, tuple) else result

    return function, [leaves[i].detach().clone() for i in places]


def load(path, units):
    """The model, and why any of it is on the CPU."""
    import support

    import pumice

    options = {"cpu": support.CPU, "gpu": support.GPU, "base-tier": support.BASE_TIER}[units]
    try:
        return pumice.load(path, **options), ""
    except pumice.Error as error:
        if "would run on the CPU" not in str(error):
            raise
        reason = re.sub(r" \(and \d+ more.*", "", str(error).splitlines()[1].partition("): ")[2])
        assert "no kernel could be made" not in reason, error
        return pumice.load(path, **options | {"compute_units": "all"}), reason


def assert_right(results, expected, function, tensors):
    """Eager rounds each step to 16 bits, and may overflow, so its float32 result counts too."""
    import support

    try:
        support.assert_matches(results, expected)
    except AssertionError:
        if not any(x.dtype in (torch.float16, torch.bfloat16) for x in tensors):
            raise
        wide = function(*(x.float() if x.is_floating_point() else x for x in tensors))
        support.assert_matches(results, tree_map(lambda a, b: a.to(b.dtype), wide, expected))


def judge(entry, sample, units, decompose):
    import support

    import pumice

    try:
        function, tensors = as_function(entry, sample)
        expected = function(*copy.deepcopy(tensors))
        with contextlib.redirect_stderr(io.StringIO()):  # A failed export prints its graph.
            path = support.save(function, tensors, decompose=decompose)
    except Exception as error:
        return "not exported", str(error)
    try:
        model, fallback = load(path, units)
        assert_right(model(*copy.deepcopy(tensors)), expected, function, tensors)
    except pumice.Error as error:
        is_fault = isinstance(error, pumice.DeviceError) or "internal error" in str(error)
        return "wrong" if is_fault else "refused", str(error).replace(str(path), "")
    except Exception as error:
        return "wrong", f"{error} for {sample.summary()}"
    finally:
        shutil.rmtree(path.parent)
    return ("fell back", fallback) if fallback else ("passed", "")


def run_entry(entry, arguments, pipe):
    torch.manual_seed(arguments.seed)
    samples = list(entry.sample_inputs("cpu", getattr(torch, arguments.dtype)))
    if arguments.samples and len(samples) > arguments.samples:
        samples = random.Random(arguments.seed).sample(samples, arguments.samples)
    pipe.send([judge(entry, sample, arguments.units, arguments.decompose) for sample in samples])


def run_entries(entries, arguments):
    """Each entry has a process of its own, so that a crash is one entry's result."""
    context = multiprocessing.get_context("fork")
    waiting, running = collections.deque(entries), {}
    while waiting or running:
        while waiting and len(running) < arguments.workers:
            entry, (reader, writer) = waiting.popleft(), context.Pipe(duplex=False)
            process = context.Process(target=run_entry, args=(entry, arguments, writer))
            process.start()
            writer.close()
            running[reader] = entry, process, time.monotonic()
        for _, process, start in running.values():
            if time.monotonic() - start > SECONDS_PER_ENTRY:
                process.kill()
        for reader in multiprocessing.connection.wait(list(running), timeout=1):
            entry, process, _ = running.pop(reader)
            try:
                outcomes = reader.recv()
            except EOFError:
                outcomes = [("wrong", "the process crashed or hung")]
            process.join()
            yield entry, outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="entries to run (default: all)")
    parser.add_argument("--units", choices=["gpu", "base-tier", "cpu"], default="gpu")
    parser.add_argument("--entries", type=int, help="run only this many, chosen by the seed")
    parser.add_argument("--samples", type=int, help="at most this many for each entry")
    parser.add_argument("--decompose", action="store_true", help="after run_decompositions()")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=1)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable()
    torch.set_num_threads(1)
    # Some samples would move to CUDA, which a forked worker cannot start.
    torch.cuda.is_available = lambda: False

    entries = deterministic_entries(getattr(torch, arguments.dtype))
    if unknown := set(arguments.names) - set(map(name_of, entries)):
        parser.error(f"no deterministic entry is named {', '.join(sorted(unknown))}")
    entries = [
        entry for entry in entries if not arguments.names or name_of(entry) in arguments.names
    ]
    if arguments.entries:
        entries = random.Random(arguments.seed).sample(entries, arguments.entries)
    # The first export is slow, and the workers inherit what it loads.
    program = torch.export.export(torch.nn.ReLU(), (torch.ones(1),))
    torch.export.save(
        program.run_decompositions() if arguments.decompose else program, io.BytesIO()
    )

    verdicts = collections.Counter()
    for entry, outcomes in run_entries(entries, arguments):
        counts = collections.Counter(kind for kind, _ in outcomes)
        verdict = next(
            (kind for kind in ("wrong", "refused", "fell back", "passed") if counts[kind]),
            "not exported",
        )
        verdicts[verdict] += 1
        reason = " ".join(next((text for kind, text in outcomes if kind == verdict), "").split())
        tally = ", ".join(f"{count} {kind}" for kind, count in counts.items())
        print(f"{verdict:12} {name_of(entry)} ({tally}) {reason[:400]}", flush=True)
    tally = ", ".join(
        f"{verdicts[kind]} {kind}"
        for kind in ("passed", "fell back", "refused", "not exported", "wrong")
    )
    share = (verdicts["passed"] + verdicts["fell back"]) / len(entries)
    print(f"{len(entries)} entries: {tally}; {share:.1%} pass")
    return 1 if verdicts["wrong"] else 0


if __name__ == "__main__":
    sys.exit(main())
