"""Writes the files of quantized/, each with its results in a .npz.

Those of kernels are the results of ExecuTorch's runtime. Its Python package cannot run a Vulkan
partition, so for those they are PyTorch's, from the quantised module.

It needs `pip install executorch`; the tests that read the files do not. Names choose some files.
"""

import logging
import sys

import torch
from executorch.backends.vulkan.quantizer import vulkan_quantizer
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401 (defines the llama ops)
from modules import ConvNet
from quantized_modules import (
    Conversions,
    Fusible,
    Gated,
    Lookups,
    QuantizedCache,
    Weights,
    WrittenOut,
)
from recording import calibrated, runtime_case, with_weights
from torch import randn
from torch.export import Dim
from torchao.quantization import (
    Int8DynamicActivationIntxWeightConfig,
    IntxWeightOnlyConfig,
    PerGroup,
)
from writing import vulkan
from xnnpack_modules import Linears


def kernels():
    # These have no meta kernels, which export needs.
    library = torch.library.Library("quantized_decomposed", "IMPL")
    library.impl("add", lambda a, *_: torch.empty_like(a), "Meta")
    library.impl("mixed_mm", lambda x, w, *_: x.new_empty(len(x), w.shape[1]), "Meta")
    library.impl("mixed_linear", lambda x, w, *_: x.new_empty(len(x), len(w)), "Meta")

    runtime_case("quantized/conversions-kernels", Conversions(), [(randn(2, 3, 8),)])
    runtime_case("quantized/weights-kernels", Weights(), [(randn(3, 8), torch.randint(6, (2, 3)))])
    calls = [(randn(2, 3, 8, 8),)]
    runtime_case(
        "quantized/convnet-kernels", calibrated(ConvNet(), calls, is_per_channel=True), calls
    )

    calls = [
        (randn(1, length, 4, 16), *randn(2, 1, length, 2, 16), torch.tensor([start]))
        for start, length in [(0, 3), (3, 1), (4, 4)]
    ]
    length = {1: Dim("length", max=4)}
    runtime_case("quantized/cache-8da8w", QuantizedCache(), calls, dynamic=(length,) * 3 + (None,))


def vulkan_case(name, module, calls, dynamic=None, **options):
    runtime_case(f"quantized/{name}", module, calls, vulkan(**options), dynamic, eager=True)


def vulkan_weights():
    calls = [(randn(3, 16),)]
    for bits in (4, 8):
        config = vulkan_quantizer.get_symmetric_quantization_config(weight_bits=bits)
        quantizer = vulkan_quantizer.VulkanQuantizer().set_global(config)
        vulkan_case(
            f"rows-vulkan_int{bits}", calibrated(Linears(16), calls, None, quantizer), calls
        )

    groups = IntxWeightOnlyConfig(torch.int4, PerGroup(32))
    calls, length = [(torch.randint(10, (1, n)),) for n in (3, 1, 8)], ({1: Dim("length", max=8)},)
    vulkan_case("groups-vulkan", with_weights(Lookups(), groups, groups), calls, length)
    vulkan_case(
        "groups-vulkan_fp16",
        with_weights(Lookups(), groups, groups),
        calls,
        length,
        force_fp16=True,
    )
    tokens = Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32))
    calls = [(randn(1, n, 64),) for n in (3, 1, 8)]
    vulkan_case("groups-vulkan_8da4w", with_weights(Linears(64, 4), tokens), calls, length)
    vulkan_case("gated-vulkan", Gated(), [(randn(2, 8), randn(2, 8))])


def vulkan_static():
    calls = [(*randn(2, 1, 8, 5, 4), randn(1, 3, 4, 4), randn(3, 8), randn(1, 8))]
    vulkan_case("static-vulkan", calibrated(Fusible(), calls, is_per_channel=True), calls)
    vulkan_case("written_out-vulkan", WrittenOut(), [(randn(1, 16, 3, 2), randn(3, 8))])


GROUPS = [kernels, vulkan_weights, vulkan_static]

if __name__ == "__main__":
    logging.disable(logging.WARNING)
    for group in GROUPS:
        if group.__name__ in sys.argv[1:] or not sys.argv[1:]:
            torch.manual_seed(0)
            group()
