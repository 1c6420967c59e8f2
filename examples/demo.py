"""Classifies a photograph with a pretrained ResNet-18, then a digit. `./dev demo` runs this."""

import shlex
import statistics
import subprocess
import time
from pathlib import Path
from typing import Any

import numpy as np
import skimage
import timm
import torch
from PIL import Image
from torchvision import transforms

import pumice

HERE = Path(__file__).parent
OUTPUT = HERE.parent / "build" / "demo"
MODEL = "timm/resnet18.a1_in1k"
# "Chelsea the cat", by Stefan van der Walt (CC0), which scikit-image ships.
PHOTOGRAPH = Path(skimage.data_dir) / "chelsea.png"


def vulkan_device() -> dict[str, Any] | None:
    devices = sorted(
        pumice.devices(), key=lambda d: (d["type"] == "software", d["type"] != "discrete")
    )
    if not devices:
        print("There is no Vulkan driver here, so only the CPU back end is used.")
    elif devices[0]["type"] == "software":
        print(
            f"There is no GPU here, so Vulkan runs on lavapipe, in software: {devices[0]['name']}."
        )
        print("That shows the results, not the speed.")
    return devices[0] if devices else None


def show_command(*arguments: object) -> None:
    words = ["pumice", *(str(word).removeprefix(f"{Path.cwd()}/") for word in arguments)]
    print(f"\n$ {shlex.join(words)}", flush=True)
    subprocess.run(words, check=True)


def compare(path: Path, x: Any, expected: Any, labels: list[str], **options: str) -> None:
    model = pumice.load(path, **options)
    times = []
    for _ in range(4):
        start = time.perf_counter()
        scores = model(x)
        times.append(time.perf_counter() - start)
    difference = np.linalg.norm(scores - expected) / np.linalg.norm(expected)
    where = "the CPU back end" if model.device == "cpu" else f"Vulkan, {model.device}"
    print(
        f"  {where}, {options.get('precision', 'fp32')}: {labels[scores.argmax()]}, "
        f"{1e3 * statistics.median(times[1:]):.1f} ms, {difference:.1e} from PyTorch",
        flush=True,
    )


def classify_photograph(device: dict[str, Any] | None) -> None:
    print(f"\nFetching {MODEL} from Hugging Face...", flush=True)
    try:
        module = timm.create_model(f"hf-hub:{MODEL}", pretrained=True).eval()
    except Exception as error:  # Each layer of the hub's client has its own kind.
        print(f"The hub cannot be reached ({type(error).__name__}), so this example is skipped.")
        return
    steps = [
        transforms.Resize(256),
        transforms.CenterCrop(224),
        transforms.ToTensor(),
        transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
    x = transforms.Compose(steps)(Image.open(PHOTOGRAPH).convert("RGB"))[None]
    labels = [timm.data.ImageNetInfo().index_to_description(i).split(",")[0] for i in range(1000)]

    OUTPUT.mkdir(parents=True, exist_ok=True)
    path, labels_path = OUTPUT / "resnet18.pt2", OUTPUT / "imagenet.txt"
    torch.export.save(torch.export.export(module, (x,)), path)
    labels_path.write_text("\n".join(labels) + "\n")
    (OUTPUT / "cat.png").write_bytes(PHOTOGRAPH.read_bytes())
    flags = ["--device", device["index"]] if device else []
    show_command("run", path, "-i", OUTPUT / "cat.png", "--labels", labels_path, *flags)

    with torch.no_grad():
        expected = module(x).numpy()
    print(f"\nFrom Python, where PyTorch says {labels[expected.argmax()]}:")
    if device:
        compare(path, x.numpy(), expected, labels, device=str(device["index"]))
    if device and device["type"] != "software":
        compare(path, x.numpy(), expected, labels, device=str(device["index"]), precision="fp16")
    compare(path, x.numpy(), expected, labels, compute_units="cpu_only")


def main() -> None:
    device = vulkan_device()
    classify_photograph(device)
    flags = ["--device", device["index"]] if device else []
    model, image, labels = HERE / "digits.pt2", HERE / "digit.npy", HERE / "digit_labels.txt"
    show_command("run", model, "-i", image, "--labels", labels, *flags)
    show_command("plan", model, *flags)


if __name__ == "__main__":
    main()
