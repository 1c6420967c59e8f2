"""Writes the .pte files beside this script, each with eager PyTorch's results in a .npz.

It needs `pip install executorch`; the tests that read the files do not. Names choose some files.
"""

import copy
import logging
import math
import shutil
import sys

import coremltools
import torch
from executorch.backends.apple.coreml.compiler import CoreMLBackend
from executorch.backends.apple.coreml.compiler.coreml_preprocess import (
    MULTIMETHOD_WEIGHT_SHARING_STRATEGY as Sharing,
)
from executorch.backends.apple.coreml.partition import CoreMLPartitioner
from executorch.backends.vulkan.patterns.rope import RotaryEmbeddingPattern
from executorch.backends.vulkan.patterns.rope_hf import HfRotaryEmbeddingPattern
from executorch.exir.dialects._ops import ops as edge_ops
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401 (defines the llama ops)
from modules import (
    Accumulator,
    Assorted,
    Branches,
    Cache,
    ConvNet,
    Decoder,
    Encoder,
    Function,
    Leaky,
    LlamaOps,
    Nested,
    Stateful,
    Tally,
    VulkanOps,
)
from torch import nn, randn
from torch.export import Dim
from writing import HERE, case, export, save, vulkan


def randomized(module):
    """Fresh batch norms do nothing, which would hide a fault."""
    for name, tensor in module.state_dict().items():
        if name.startswith("stem.1") and tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    return module


def plain_and_vulkan(**more):
    return {"plain": {}, "vulkan": {"partitioners": vulkan()}, **more}


def convnet():
    module, calls = randomized(ConvNet()), [(randn(1, 3, 8, 8),)]
    blocked = [edge_ops.edge.aten.max_pool2d_with_indices.default, edge_ops.edge.aten.mean.dim]
    variants = plain_and_vulkan(
        fp16={"partitioners": vulkan(force_fp16=True)},
        split={"partitioners": vulkan(blocked)},
        inline={"partitioners": vulkan(blocked), "extract_delegate_segments": False},
        unplanned={"memory_planning_pass": MemoryPlanningPass(alloc_graph_input=False)},
    )
    case("convnet", module, calls, variants)
    save("external/kernels", export(module, calls[0]), external_constants=True)
    shards = vulkan(external_constants_max_data_bytes=1024)
    save("external/vulkan", export(module, calls[0]), shards)

    last = module.to(memory_format=torch.channels_last)
    image = calls[0][0].contiguous(memory_format=torch.channels_last)
    save("convnet-channels_last", export(last, (image,)))


def dynamic():
    batch, length = Dim("batch", max=4), Dim("length", max=12)
    calls = [
        (torch.randint(20, shape), (torch.arange(shape[1]) != 2).long().repeat(shape[0], 1))
        for shape in [(2, 5), (4, 12), (1, 1), (3, 7)]
    ]
    variants = plain_and_vulkan(fp16={"partitioners": vulkan(force_fp16=True)})
    case("encoder", Encoder(), calls, variants, ({0: batch, 1: length},) * 2)

    calls = [(randn(size, 3, 8, 8),) for size in (2, 4, 1)]
    case("batches", randomized(ConvNet()), calls, plain_and_vulkan(), ({0: batch},))

    # The number of parts fixes one axis, and the padding is not largest where the input is.
    ragged = Function(lambda x: nn.functional.pad(sum(x.unbind(1)), (0, 12 - x.shape[2])))
    calls = [(randn(2, 3, size),) for size in (5, 1, 10)]
    case("ragged", ragged, calls, {"plain": {}}, (({2: Dim("width", max=10)},),))
    calls = [(randn(3, 4) > 0,), (randn(3, 4) > 0,)]
    case("nonzero", Function(lambda x: x.nonzero() * 2), calls, {"plain": {}})


def assorted():
    case("assorted", Assorted(), [(randn(4, 6), torch.tensor([5, 0, 3]))], plain_and_vulkan())
    calls = [(randn(2, 4) + shift,) for shift in (3, -3)] + [(torch.full((2, 4), 0.5),)]
    case("branches", Branches(), calls, plain_and_vulkan())
    x = randn(2, 4)
    save("signatures/nested", export(Nested(), ((x, x + 1), 3), {"shift": x + 2}))


def buffers():
    calls = [(randn(2, 4),) for _ in range(3)]
    aliased = {"partitioners": vulkan(alias_buffer_mutations=True)}
    case("accumulator", Accumulator(), calls, plain_and_vulkan(aliased=aliased))
    saved = {"passes": [InitializedMutableBufferPass(["total", "calls"])]}
    case("primed", Accumulator(2.0), calls, {"plain": saved, "aliased": aliased})
    save("refused/ambiguous_buffer", export(Leaky(), calls[0]), vulkan())
    calls = [(randn(2, 4), torch.tensor([start])) for start in (0, 4, 1)]
    case("cache", Cache(), calls, plain_and_vulkan())


def lookalikes():
    """Buffers that a partition does not tell from its constants, or from one another."""

    def scaled(state, x):
        return state.ones.add_(x * state.zeros + x) * 2

    def as_weight(state, x):
        y = nn.functional.linear(x + state.zeros, state.ones)
        state.ones.copy_(x.sin())
        return y

    def coupled(state, x):
        ones, zeros = state.zeros + x, state.ones + state.zeros
        state.ones.copy_(ones)
        state.zeros.copy_(zeros)
        return ones * zeros

    for step in (scaled, as_weight, coupled):
        save(f"refused/buffer_{step.__name__}", export(Stateful(step), (randn(4, 4),)), vulkan())

    def delayed(state, x):
        y = x + state.ones
        state.ones.copy_(x.sin())
        return y

    calls = [(randn(4, 4),) for _ in range(3)]
    case("delayed", Stateful(delayed), calls, {"vulkan": {"partitioners": vulkan()}})


def merged():
    def twice(x):
        y = x.sin()
        return y, y.clone()

    def among_others(x):
        y, mean = x.cumsum(0).sin(), x.mean(0, keepdim=True).cos()
        return y, mean, y.clone(), mean.clone(), (y * x).view(-1)

    def unknown(x):
        y = x.sin()
        return y, x.cos(), y.clone()

    calls = [(randn(2, 4),)]
    case("twice", Function(twice), calls, {"vulkan": {"partitioners": vulkan()}})
    case("merged", Function(among_others), calls, {"vulkan": {"partitioners": vulkan()}})
    save("refused/merged", export(Function(unknown), calls[0]), vulkan())
    view = Stateful(lambda state, x: x + state.ones)
    view.ones = randn(3, 4)[1]
    save("refused/view", export(view, calls[0]), vulkan())


def numbers():
    def of_sizes(x):
        n = x.shape[0]
        return (
            x[: round(n / 2)] * 2,
            x[: math.ceil(n / 4)] * 2,
            x * torch.sym_ite(n > 5, n, 2 * n),
            x + round(-n / 2),
        )

    calls = [(randn(size, 2),) for size in (8, 4, 5, 6, 7, 9, 12)]
    sizes = (({0: Dim.DYNAMIC(min=4, max=12)},),)
    case("numbers", Function(of_sizes), calls, {"plain": {}}, sizes)
    constants = {"get_floor": -math.inf, "get_name": "-inf"}
    program = export(Function(lambda x, fill: x * 2), (randn(2), -math.inf))
    save("signatures/infinite", program, constant_methods=constants)


def decoders():
    calls = [
        (torch.randint(20, (1, length)), torch.tensor([start]))
        for start, length in [(0, 5), (5, 1), (6, 3), (9, 7)]
    ]
    for name, module, variants in [
        ("llama", Decoder(RotaryEmbeddingPattern(), 4), {"force_fp16": True}),
        ("llama_hf", Decoder(HfRotaryEmbeddingPattern(), 8), None),
    ]:
        reference = copy.deepcopy(module)
        reference.fused = False
        more = {"fp16": {"partitioners": vulkan(**variants)}} if variants else {}
        dynamic = ({1: Dim("length", max=8)}, None)
        case(name, module, calls, plain_and_vulkan(**more), dynamic, reference)


def own_ops():
    """These are compared with ExecuTorch's definitions of them, run eagerly."""
    case("llama_ops", LlamaOps(), [(randn(1, 3, 2, 8),), (randn(1, 3, 2, 8),)], {"plain": {}})
    calls = [(randn(1, 2, 4, 8), torch.tensor([1, -1, 7, 0]))]
    case("vulkan_ops", VulkanOps(), calls, {"vulkan": {"partitioners": vulkan()}})


def methods():
    x = (randn(2, 4),)
    programs = {
        "forward": export(Function(lambda x: x.relu() + 1), x),
        "halve": export(Function(lambda x: x.cumsum(1) / 2), x),
    }
    save("signatures/methods", programs, vulkan(), {"get_max_length": 16, "get_scale": 0.1})


def shared_buffers():
    x = (randn(2, 4),)
    for name, has_names in (("tally", True), ("tally_unnamed", False)):
        save(
            f"signatures/{name}",
            {"add": export(Tally(True), x), "read": export(Tally(False), x)},
            memory_planning_pass=MemoryPlanningPass(share_mutable_buffers=True),
            emit_mutable_buffer_names=has_names,
        )
    save("signatures/tally_apart", {"add": export(Tally(True), x), "read": export(Tally(False), x)})


def refusals():
    mapped = Function(lambda x: torch._higher_order_ops.map(torch.sin, x))
    save("refused/loop", export(mapped, (randn(3, 4),)))


def coreml():
    layers = nn.Sequential(nn.Conv2d(3, 4, 3), Function(lambda x: x + x.relu()), nn.Linear(6, 2))
    program = export(layers, (randn(1, 3, 8, 8),))
    skipping = CoreMLPartitioner(skip_ops_for_coreml_delegation=["aten.add.tensor"])
    save("coreml/split", program, [skipping])

    specs = CoreMLBackend.generate_compile_specs(minimum_deployment_target=coremltools.target.iOS18)
    specs.append(
        CoreMLBackend.generate_multimethod_weight_sharing_strategy_compile_spec(Sharing.POSITIONAL)
    )
    linear, x = nn.Linear(4, 4), (randn(2, 4),)
    programs = {
        "prefill": export(nn.Sequential(linear, nn.ReLU()), x),
        "decode": export(nn.Sequential(linear, nn.Tanh(), nn.Softmax(1)), x),
    }
    save("coreml/shared", programs, [CoreMLPartitioner(compile_specs=specs)])


GROUPS = [
    convnet, dynamic, assorted, buffers, lookalikes, merged, numbers, decoders, own_ops, methods,
    shared_buffers, refusals, coreml,
]  # fmt: skip

if __name__ == "__main__":
    logging.disable(logging.WARNING)
    for group in GROUPS:
        if group.__name__ in sys.argv[1:] or not sys.argv[1:]:
            if group is convnet:  # The names of weights files depend on their contents.
                shutil.rmtree(HERE / "external", ignore_errors=True)
            torch.manual_seed(0)
            group()
