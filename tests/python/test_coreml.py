"""python -m pumice.coreml. Apple's runtime is not here, so a stand-in answers for it."""

import importlib.metadata
import json
import platform
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import coremltools as ct
import numpy as np
import pytest
from coremltools.converters.mil import Builder as mb
from coremltools.models import compute_device, compute_plan

from pumice.coreml.__main__ import main

FILES = Path(__file__).parents[1] / "pte"


@pytest.fixture(autouse=True)
def not_a_mac(monkeypatch):
    monkeypatch.setattr(platform, "mac_ver", lambda: ("", ("", "", ""), ""))


@pytest.fixture
def run(capfd):
    def run(path, *flags, status=0):
        capfd.readouterr()
        assert main(["--model_path", str(path), *flags]) == status
        out, err = capfd.readouterr()
        return err if status else json.loads(out) if "--json" in flags else out

    return run


def convert(program, path, **options):
    ct.convert(program, skip_model_load=True, pass_pipeline=ct.PassPipeline.EMPTY, **options).save(
        str(path)
    )
    return path


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    """Two functions, of which one has nested blocks."""
    folder, opset = tmp_path_factory.mktemp("coreml"), ct.target.iOS18

    @mb.program([mb.TensorSpec((2, 4))], opset_version=opset)
    def branching(x):
        is_positive = mb.greater(x=mb.reduce_sum(x=x), y=0.0)
        return mb.cond(
            pred=is_positive, _true_fn=lambda: mb.sin(x=x), _false_fn=lambda: mb.cos(x=x)
        )

    @mb.program([mb.TensorSpec((2, 4))], opset_version=opset)
    def dense(x):
        codes, scale = np.ones((3, 4), np.int8), np.ones((3, 1), np.float32)
        weight = mb.constexpr_blockwise_shift_scale(data=codes, scale=scale)
        return mb.relu(x=mb.linear(x=x, weight=weight))

    descriptor = ct.utils.MultiFunctionDescriptor()
    for name, program in {"branching": branching, "dense": dense}.items():
        options = {"minimum_deployment_target": opset, "compute_precision": ct.precision.FLOAT32}
        descriptor.add_function(
            str(convert(program, folder / f"{name}.mlpackage", **options)), "main", name
        )
    descriptor.default_function_name = "dense"
    ct.utils.save_multifunction(descriptor, str(folder / "both.mlpackage"))
    return folder / "both.mlpackage"


def ops_by(key, plan):
    groups = {}
    for op in plan["ops"]:
        groups.setdefault(op[key], []).append(op["op"])
    return groups


def test_it_walks_every_function_and_block_and_never_guesses(run, package):
    plan = run(package, "--json")
    assert ops_by("function", plan) == {
        "branching": ["reduce_sum", "greater", "cond", "sin", "cos"],
        "dense": ["constexpr_blockwise_shift_scale", "linear", "relu"],
    }
    assert plan["summary"] == {"ane": 0, "gpu": 0, "cpu": 0, "unknown": 8, "partitions": 1}
    for op in plan["ops"]:
        assert (op["unit"], op["capable_units"], op["cost"]) == ("unknown", [], None)
        assert "only Apple's runtime knows" in op["reason"]


def test_it_opens_every_partition_of_a_pte(run):
    text = run(FILES / "coreml/split.pte", "--compute_units", "all", "--show_non_ane")
    first, second = text.split("forward, partition 1")
    assert "forward, partition 0" in first and "conv" in first and "linear" in second
    assert "const" not in text
    assert "only Apple's runtime knows the placement" in second


def test_without_coremltools_it_says_what_to_install():
    program = (
        "import runpy, sys; sys.modules['coremltools'] = None;"
        "runpy.run_module('pumice.coreml', run_name='__main__')"
    )
    arguments = [sys.executable, "-c", program, "--model_path", FILES / "coreml/split.pte"]
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert done.returncode == 2
    assert "pip install 'pumice[coreml]'" in done.stderr


@pytest.mark.parametrize(("version", "status"), [("8.1", 2), ("8.2", 0), ("10.0b1", 0)])
def test_a_coremltools_that_cannot_compile_a_path_is_refused(run, monkeypatch, version, status):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version)
    printed = run(FILES / "coreml/split.pte", status=status)
    assert ("8.2 or later, and found 8.1" in printed) == bool(status)


def test_methods_that_share_a_package_get_their_own_function(run):
    ops = ops_by("model", run(FILES / "coreml/shared.pte", "--json"))
    assert {model: [op for op in own if op != "cast"] for model, own in ops.items()} == {
        "prefill, partition 0": ["linear", "relu"],
        "decode, partition 0": ["linear", "tanh", "softmax"],
    }


def test_it_lists_the_layers_of_a_neural_network(run, tmp_path):
    @mb.program([mb.TensorSpec((2, 4))])
    def program(x):
        return mb.softmax(x=mb.linear(x=x, weight=np.ones((3, 4), np.float32)))

    path = convert(program, tmp_path / "old.mlpackage", convert_to="neuralnetwork")
    assert ops_by("function", run(path, "--json")) == {"main": ["innerProduct", "softmaxND"]}


def test_it_reads_the_text_of_a_compiled_model(run, tmp_path):
    path = tmp_path / "model.mlmodelc"
    path.mkdir()
    assert "Give the .mlpackage" in run(path, status=2)
    (path / "model.mil").write_text(
        """program(1.3)
[buildInfo = dict<string, string>({{"coremlc-version", "1"}})]
{
    func main<ios18>(tensor<fp16, [2, 4]> x, state<tensor<fp16, [2, 2]>> kept) {
        int32 axis = const()[name = string("axis"), val = int32(1)];
        tensor<fp16, [2, 2]> a, tensor<fp16, [2, 2]> b = split(x = x)[name = string("s")];
        write_state(data = a, input = kept)[name = string("w")];
        fp16 y = reduce_sum(x = b)[name = string("y")];
    } -> (y);
}
"""
    )
    ops = [(op["function"], op["op"], op["name"]) for op in run(path, "--json")["ops"]]
    assert ops == [("main", "split", "a"), ("main", "write_state", ""), ("main", "reduce_sum", "y")]


def test_bad_input_is_named(run, tmp_path):
    assert "no such file" in run(tmp_path / "absent.pte", status=2)
    assert "its partitions are for VulkanBackend" in run(FILES / "convnet-vulkan.pte", status=2)
    (tmp_path / "empty.mlpackage").mkdir()
    assert "not a whole Core ML model" in run(tmp_path / "empty.mlpackage", status=2)
    whole = (FILES / "coreml/split.pte").read_bytes()
    for old, new in [(b'"metadata.json"', b'"../../../x.js"'), (b'"nodes"', b'"nodez"')]:
        assert old[::-1] in whole
        (tmp_path / "bad.pte").write_bytes(whole.replace(old[::-1], new[::-1]))
        assert "partition 0 is damaged" in run(tmp_path / "bad.pte", status=2)


class StandInRuntime:
    """Takes the place of coremltools' native layer alone, and gives its own Python classes.

    It places only a default function that is named "main", the one form known to work on a Mac.
    """

    ane, gpu, cpu = (
        object.__new__(getattr(compute_device, f"ML{kind}ComputeDevice"))
        for kind in ("NeuralEngine", "GPU", "CPU")
    )

    def __init__(self, spec):
        def block_of(block):
            operations = [
                compute_plan.MLModelStructureProgramOperation(
                    {},
                    op.type if op.type == "const" else f"ios18.{op.type}",
                    [compute_plan.MLModelStructureProgramNamedValueType(op.outputs[0].name, None)],
                    [block_of(inner) for inner in op.blocks],
                    name == "main" and spec.description.defaultFunctionName in ("", name),
                )
                for op in block.operations
            ]
            return compute_plan.MLModelStructureProgramBlock([], operations, [])

        functions = {}
        for name, function in spec.mlProgram.functions.items():
            block = block_of(function.block_specializations[function.opset])
            functions[name] = compute_plan.MLModelStructureProgramFunction([], block)
        program = compute_plan.MLModelStructureProgram(functions)
        self.model_structure = compute_plan.MLModelStructure(None, program, None)

    def get_compute_device_usage_for_mlprogram_operation(self, op):
        if not op.__proxy__ or op.operator_name in ("const", "ios18.cond"):
            return None
        preferred = {"ios18.linear": self.ane, "ios18.relu": self.gpu}.get(op.operator_name)
        devices = [preferred, self.cpu] if preferred else [self.cpu]
        return compute_plan.MLComputePlanDeviceUsage(devices[0], devices)

    def get_estimated_cost_for_mlprogram_operation(self, op):
        weight = {"ios18.linear": 0.75, "ios18.relu": 0.25}.get(op.operator_name)
        return weight and compute_plan.MLComputePlanCost(weight)


@pytest.fixture
def mac(monkeypatch, not_a_mac):
    """Everything above libcoremlpython is coremltools' own. Gives the units that were asked for."""
    asked = set()

    def compile_model(path):
        compiled = Path(tempfile.mkdtemp())
        (compiled / "spec").write_bytes(ct.utils.load_spec(path).SerializeToString())
        return str(compiled)

    def get_compute_plan(path, units):
        asked.add(units)
        spec = ct.proto.Model_pb2.Model.FromString(Path(path, "spec").read_bytes())
        return compute_plan.MLComputePlan(StandInRuntime(spec))

    proxy = SimpleNamespace(compileModel=compile_model, get_compute_plan=get_compute_plan)
    native = SimpleNamespace(_MLModelProxy=proxy)
    monkeypatch.setitem(sys.modules, "coremltools.libcoremlpython", native)
    monkeypatch.setattr(platform, "mac_ver", lambda: ("15.1", ("", "", ""), "arm64"))
    monkeypatch.setattr(ct.utils, "_macos_version", lambda: (15, 1))
    monkeypatch.setattr(compute_plan, "_MLComputePlanProxy", StandInRuntime)
    monkeypatch.setattr(compute_plan, "_MLModelProxy", proxy)
    return asked


def test_on_a_mac_it_reports_what_core_ml_dispatches(run, package, mac):
    plan = run(package, "--json", "--compute_units", "all")
    assert mac == {"ALL"}
    assert ops_by("unit", plan) == {
        "cpu": ["reduce_sum", "greater", "sin", "cos", "constexpr_blockwise_shift_scale"],
        "ane": ["linear"],
        "gpu": ["relu"],
    }
    linear = next(op for op in plan["ops"] if op["op"] == "linear")
    assert (linear["capable_units"], linear["cost"]) == (["ane", "cpu"], 0.75)

    dense = run(package, "--show_non_ane").split("function dense")[1]
    rows = [line.split() for line in dense.splitlines()]
    assert ["ANE", "1", "33.3%", "75.0%"] in rows
    assert ["1", "relu", "GPU", "GPU,", "CPU", "25.0%"] in rows
    assert "constexpr" in dense and "linear" not in dense


@pytest.mark.parametrize("file", ["split.pte", "shared.pte"])
def test_on_a_mac_every_partition_of_a_pte_is_placed(run, mac, file):
    plan = run(FILES / "coreml" / file, "--json")
    assert (plan["summary"]["unknown"], plan["summary"]["partitions"]) == (0, 2)
    assert all(model["summary"]["cpu"] for model in plan["models"])


def test_on_a_mac_a_compiled_model_says_which_functions_were_not_placed(
    run, package, mac, tmp_path
):
    descriptor = ct.utils.MultiFunctionDescriptor()
    descriptor.add_function(str(package), "dense", "main")
    descriptor.add_function(str(package), "branching", "other")
    descriptor.default_function_name = "main"
    ct.utils.save_multifunction(descriptor, str(tmp_path / "a.mlpackage"))
    compiled = ct.utils.compile_model(str(tmp_path / "a.mlpackage"), str(tmp_path / "a.mlmodelc"))
    units = {(op["function"], op["unit"]) for op in run(compiled, "--json")["ops"]}
    assert units == {("main", "ane"), ("main", "gpu"), ("main", "cpu"), ("other", "unknown")}
    assert "only the default one, so give the .mlpackage" in run(compiled)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (ct.utils.MultiFunctionDescriptor, "add_function"),
        (ct.utils, "save_multifunction"),
        (ct.utils, "compile_model"),
        (compute_plan.MLComputePlan, "load_from_path"),
        (StandInRuntime, "get_compute_device_usage_for_mlprogram_operation"),
    ],
)
def test_on_a_mac_an_error_of_coremltools_is_one_line(run, package, mac, monkeypatch, owner, name):
    def fail(*arguments, **options):
        raise Exception("planted")

    monkeypatch.setattr(owner, name, fail)
    assert run(package, status=2).endswith("error: Core ML cannot plan both.mlpackage: planted\n")
