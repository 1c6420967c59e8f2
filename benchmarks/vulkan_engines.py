"""How each Vulkan engine converts a model and calls it, for against_vulkan.py.

Imports are local, so that converting and timing each need only their own packages.
"""

import copy
import functools
import subprocess
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np

Loaded = tuple[Callable[..., list[Any]], str]


class Engine(Protocol):
    def configurations(self, precision: str) -> list[str]:
        """Those worth trying. The fastest that is right stands for the engine."""

    def convert(self, module: Any, inputs: tuple[Any, ...], folder: Path) -> None: ...

    def load(self, folder: Path, precision: str, configuration: str, device: int) -> Loaded:
        """A function from host arrays to host arrays, and the engine's version and device."""


class Pumice:
    def configurations(self, precision: str) -> list[str]:
        return ["default"]

    def convert(self, module: Any, inputs: tuple[Any, ...], folder: Path) -> None:
        import torch

        torch.export.save(torch.export.export(module, inputs), folder / "model.pt2")

    def load(self, folder: Path, precision: str, configuration: str, device: int) -> Loaded:
        import pumice

        model = pumice.load(
            folder / "model.pt2",
            device=device,
            compute_units="gpu_only",
            precision="fp16" if precision == "fp16" else "model",
        )

        def call(*arrays: Any) -> list[Any]:
            results = model(*arrays)
            return list(results) if isinstance(results, tuple) else [results]

        return call, f"{pumice.__version__} on {model.device}"


class Ncnn:
    def configurations(self, precision: str) -> list[str]:
        return ["default", "no_winograd", *(["fp32_sums"] if precision == "fp16" else [])]

    def convert(self, module: Any, inputs: tuple[Any, ...], folder: Path) -> None:
        import pnnx
        import torch

        torch.jit.trace(module, inputs, check_trace=False).save(folder / "model.pt")
        shapes = [f"{list(x.shape)}{'f32' if x.is_floating_point() else 'i64'}" for x in inputs]
        flags = [f"inputshape={','.join(shapes).replace(' ', '')}", "fp16=0"]
        subprocess.run([pnnx.EXEC_PATH, "model.pt", *flags], cwd=folder, check=True)
        for file in {*folder.iterdir()} - {*folder.glob("model.ncnn.*")}:
            file.unlink()

    def load(self, folder: Path, precision: str, configuration: str, device: int) -> Loaded:
        import ncnn

        name = ncnn.get_gpu_info(device).device_name()  # With no GPU, a net would use the CPU.
        net, half = ncnn.Net(), precision == "fp16"
        net.opt.use_vulkan_compute = True
        net.opt.use_fp16_packed = net.opt.use_fp16_storage = half
        net.opt.use_fp16_arithmetic = half and configuration != "fp32_sums"
        net.opt.use_winograd_convolution = configuration != "no_winograd"
        net.set_vulkan_device(device)
        if net.load_param(str(folder / "model.ncnn.param")) or net.load_model(
            str(folder / "model.ncnn.bin")
        ):
            raise RuntimeError("ncnn cannot load what pnnx wrote")
        input_names, output_names = net.input_names(), sorted(net.output_names())

        def call(*arrays: Any) -> list[Any]:
            # ncnn has no batch axis, and takes indices as int32.
            given = [x[0].astype(np.int32) if x.dtype.kind == "i" else x[0] for x in arrays]
            with net.create_extractor() as extractor:
                for input_name, x in zip(input_names, given, strict=True):
                    extractor.input(input_name, ncnn.Mat(x))
                results = [extractor.extract(output_name) for output_name in output_names]
                if any(status for status, _ in results):
                    raise RuntimeError("ncnn failed to run the model")
                return [np.array(result) for _, result in results]

        return call, f"{metadata.version('ncnn')} on {name}"


class Iree:
    # It compiles ahead of time, and each target fails on some models. Of those for NVIDIA, ampere
    # has matrix units and pascal none.
    FLAGS: ClassVar = {
        "default": ["--iree-vulkan-target=ampere"],
        "no_matrix_units": ["--iree-vulkan-target=pascal"],
        "im2col": ["--iree-vulkan-target=pascal", "--iree-global-opt-use-im2col-for-convs"],
    }

    def configurations(self, precision: str) -> list[str]:
        return [name for name in self.FLAGS if precision == "fp16" or name != "no_matrix_units"]

    def convert(self, module: Any, inputs: tuple[Any, ...], folder: Path) -> None:
        import torch
        from iree import compiler
        from iree.turbine import aot

        class InHalf(torch.nn.Module):  # type: ignore[misc]
            def __init__(self) -> None:
                super().__init__()
                self.inner = copy.deepcopy(module).half()

            def forward(self, *xs: Any) -> Any:
                ys = self.inner(*(x.half() if x.is_floating_point() else x for x in xs))
                return tuple(y.float() for y in torch.utils._pytree.tree_leaves(ys))

        # Its Vulkan back end cannot compile attention as one op.
        sdpa = torch.ops.aten.scaled_dot_product_attention.default

        def written_out(q: Any, k: Any, v: Any, *_: Any, scale: Any = None) -> Any:
            """With no mask, since the inputs have no padding."""
            return (q @ k.mT * (scale or q.shape[-1] ** -0.5)).softmax(-1) @ v

        convolutions = sum(isinstance(part, torch.nn.Conv2d) for part in module.modules())
        source = folder / "model.mlirbc"
        for precision, variant in (("fp32", module), ("fp16", InHalf())):
            program = torch.export.export(variant, inputs)
            if any(node.target == sdpa for node in program.graph.nodes):
                aot.export(program.run_decompositions({sdpa: written_out})).save_mlir(source)
            else:
                aot.export(variant, *inputs).save_mlir(source)
            for configuration in self.configurations(precision):
                stem = folder / f"{precision}-{configuration}"
                if configuration == "im2col" and convolutions < 2:
                    stem.with_suffix(".error").write_text("the model is not convolutional")
                    continue
                flags = ["--iree-hal-target-device=vulkan", "--iree-opt-level=O3"]
                try:
                    compiler.compile_file(
                        str(source),
                        output_file=f"{stem}.vmfb",
                        extra_args=flags + self.FLAGS[configuration],
                    )
                except compiler.CompilerToolError as error:
                    lines = [line for line in str(error).splitlines() if "error: " in line]
                    reason = lines[0].partition("error: ")[2] if lines else "the compiler crashed"
                    stem.with_suffix(".error").write_text(reason)
        source.unlink()

    def load(self, folder: Path, precision: str, configuration: str, device: int) -> Loaded:
        from iree import runtime

        stem = folder / f"{precision}-{configuration}"
        if stem.with_suffix(".error").exists():
            raise RuntimeError(f"not compiled: {stem.with_suffix('.error').read_text()}")
        driver = runtime.get_driver("vulkan")
        info = driver.query_available_devices()[device]
        config = runtime.Config(device=driver.create_device(info))
        program = runtime.VmModule.mmap(config.vm_instance, f"{stem}.vmfb")
        main = runtime.load_vm_module(program, config).main

        @functools.cache
        def staging(size: int) -> Any:
            memory = runtime.MemoryType.HOST_LOCAL | runtime.MemoryType.DEVICE_VISIBLE
            usage = runtime.BufferUsage.TRANSFER_TARGET | runtime.BufferUsage.MAPPING_SCOPED
            return config.device.allocator.allocate_buffer(int(memory), int(usage), size)

        # In 3.14, `to_host` hands Vulkan a pointer that is not aligned as it requires.
        def to_host(array: Any) -> Any:
            source = array._buffer_view.get_buffer()
            target, done = staging(source.byte_length()), config.device.create_semaphore(0)
            config.device.queue_copy(source, target, [], [(done, 1)])
            runtime.HalFence.create_at(done, 1).wait()
            return target.map().asarray(array.shape, array.dtype).copy()

        def call(*arrays: Any) -> list[Any]:
            results = main(*arrays)
            return [to_host(y) for y in (results if isinstance(results, tuple) else [results])]

        return call, f"{metadata.version('iree-base-runtime')} on {info['name']}"


ENGINES: dict[str, Engine] = {"pumice": Pumice(), "ncnn": Ncnn(), "iree": Iree()}
