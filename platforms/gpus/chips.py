"""Mesa's drivers on fake devices. They report limits and compile pipelines, but execute nothing."""

import functools
import json
import os
import shutil
import subprocess
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import debian

BUILD = debian.ROOT / "build" / "drivers"
DRIVERS = ["mesa-vulkan-drivers", "mesa-drm-shim"]
# What platforms/arm builds, and the libraries that it links.
ARM_PROGRAMS = debian.ROOT / "build/arm/bin"
ARM_LIBRARIES = debian.ROOT / ".dev/arm/tree/usr/lib/aarch64-linux-gnu"
# A program's own search path could supply older ones, and conda's libdrm sees no fake device.
PRELOADED = [
    "libdrm.so.2",
    "libdrm_amdgpu.so.1",
    "libstdc++.so.6",
    "libgcc_s.so.1",
    "libvulkan.so.1",
]


class ChipError(Exception):
    """A program failed under a chip."""


@functools.cache
def mesa() -> debian.Tree:
    return debian.unpack("mesa", "unstable", [*DRIVERS, "vulkan-validationlayers", "libdrm-dev"])


@functools.cache
def _fake_kernel(name: str) -> Path:
    if name != "i915":
        return mesa().libraries / f"lib{name}_noop_drm_shim.so"
    source, library = Path(__file__).with_name("fake_i915.c"), BUILD / "fake_i915.so"
    include, unfinished = (
        mesa().path / "usr/include",
        BUILD / f"fake_i915.{threading.get_native_id()}",
    )
    BUILD.mkdir(parents=True, exist_ok=True)
    # After the compiler's own headers, since the tree also has those of another C library.
    headers = [f"-idirafter{include}", f"-idirafter{include}/libdrm"]
    subprocess.run(["gcc", "-shared", "-fPIC", *headers, source, "-o", unfinished], check=True)
    return unfinished.replace(library)


@dataclass(frozen=True)
class Chip:
    name: str
    product: str
    manifest: str
    kernel: str
    settings: Mapping[str, str]

    def tree(self) -> debian.Tree:
        return mesa()

    def command(self, words: Sequence[str | Path]) -> list[str]:
        """Words that run a program, which must be a binary, with this chip's fake kernel."""
        program = shutil.which(words[0])
        if program is None:
            raise ChipError(f"no program is named {words[0]}")
        libraries = [self.tree().libraries / name for name in PRELOADED]
        loader = self.tree().loader([_fake_kernel(self.kernel), *libraries])
        return [*loader, program, *map(str, words[1:])]

    def environment(self) -> dict[str, str]:
        """Only this driver is seen, and what it compiles stays out of the user's caches."""
        shared = self.tree().path / "usr/share"
        hidden = {"VK_ADD_DRIVER_FILES", "VK_ADD_LAYER_PATH", "DISPLAY", "WAYLAND_DISPLAY"}
        return {
            **{name: value for name, value in os.environ.items() if name not in hidden},
            **self.settings,
            "VK_DRIVER_FILES": str(shared / f"vulkan/icd.d/{self.manifest}_icd.json"),
            "VK_LAYER_PATH": str(shared / "vulkan/explicit_layer.d"),
            "VK_LOADER_LAYERS_DISABLE": "~implicit~",
            "DRIRC_CONFIGDIR": str(shared / "drirc.d"),
            "MESA_SHADER_CACHE_DISABLE": "true",
            "PUMICE_CACHE_DIR": str(BUILD / "cache" / self.name),
        }

    def output(self, *words: str | Path, **variables: str) -> str:
        environment = self.environment() | variables
        done = subprocess.run(self.command(words), env=environment, capture_output=True, text=True)
        if done.returncode != 0:
            raise ChipError(
                f"{words[0]} ended with status {done.returncode}: {done.stderr.strip()}"
            )
        return done.stdout

    def profile(self) -> dict[str, Any]:
        devices = json.loads(self.output("pumice", "devices", "--json"))["devices"]
        if not devices:
            raise ChipError("the driver does not find its fake device")
        return dict(devices[0])


class ArmChip(Chip):
    """One whose driver Debian builds only for Arm. It runs the Arm build's programs in qemu."""

    def tree(self) -> debian.Tree:
        return debian.unpack("mesa-arm64", "unstable", DRIVERS, architecture="arm64")

    def command(self, words: Sequence[str | Path]) -> list[str]:
        program, tree = ARM_PROGRAMS / words[0], self.tree()
        qemu = debian.unpack("qemu", "unstable", ["qemu-user"], alone=True)
        names = [f"lib{self.kernel}_noop_drm_shim.so", *PRELOADED]
        loader = tree.loader([tree.libraries / name for name in names], [ARM_LIBRARIES])
        return [
            str(word) for word in [qemu.path / "usr/bin/qemu-aarch64", *loader, program, *words[1:]]
        ]


def _radv(name: str, product: str) -> Chip:
    return Chip(f"radv-{name}", product, "radeon", "amdgpu", {"AMDGPU_GPU_ID": name})


def _anv(name: str, product: str, pci_id: int, cores: int, units: int, discrete: bool) -> Chip:
    values = {"PCI_ID": pci_id, "CORES": cores, "UNITS_PER_CORE": units, "DISCRETE": discrete}
    settings = {f"FAKE_I915_{key}": str(int(value)) for key, value in values.items()}
    return Chip(f"anv-{name}", product, "intel", "i915", settings)


def _nvk(name: str, product: str, chipset: str) -> Chip:
    return Chip(f"nvk-{name}", product, "nouveau", "nouveau", {"NOUVEAU_CHIPSET": chipset})


def _turnip(number: int) -> Chip:
    settings = {"FD_GPU_ID": str(number)}
    return Chip(f"turnip-a{number}", f"Adreno {number}", "freedreno", "freedreno", settings)


CHIPS = {
    chip.name: chip
    for chip in [
        _radv("polaris10", "Radeon RX 580 (GCN 4)"),
        _radv("renoir", "Ryzen 4000 (GCN 5)"),
        _radv("navi10", "Radeon RX 5700 (RDNA 1)"),
        _radv("navi21", "Radeon RX 6800 (RDNA 2)"),
        _radv("vangogh", "Steam Deck (RDNA 2)"),
        _radv("navi31", "Radeon RX 7900 (RDNA 3)"),
        _radv("strix1", "Radeon 890M (RDNA 3.5)"),
        _radv("gfx1201", "Radeon RX 9070 (RDNA 4)"),
        _anv("skl", "HD 530 (Gen9)", 0x1912, cores=3, units=8, discrete=False),
        _anv("tgl", "Iris Xe", 0x9A49, cores=6, units=16, discrete=False),
        _anv("dg2", "Arc A770", 0x56A0, cores=32, units=16, discrete=True),
        _anv("lnl", "Arc 140V (Xe2)", 0x64A0, cores=8, units=8, discrete=False),
        _anv("bmg", "Arc B580 (Xe2)", 0xE20B, cores=20, units=8, discrete=True),
        _nvk("turing", "GeForce RTX 20", "162"),
        _nvk("ampere", "GeForce RTX 30", "172"),
        _nvk("ada", "GeForce RTX 40", "192"),
        _turnip(660),
        _turnip(750),
        _turnip(830),
        Chip("asahi-m1", "Apple M1", "asahi", "asahi", {}),
    ]
}
# Emulation is too slow for the check, so this one only gives its profile.
MALI = ArmChip("panvk-g610", "Mali-G610", "panfrost", "panfrost", {"PAN_GPU_ID": "a867"})
