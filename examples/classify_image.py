"""Classifies a photograph with a pretrained ResNet-18: python classify_image.py [IMAGE]"""

import sys
from pathlib import Path

import skimage
import timm
from PIL import Image

import pumice

# "Chelsea the cat", by Stefan van der Walt (CC0), which scikit-image ships.
path = sys.argv[1] if len(sys.argv) > 1 else Path(skimage.data_dir, "chelsea.png")

module = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()
prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
image = prepare(Image.open(path).convert("RGB"))[None]

model = pumice.compile(module, (image,), precision="fp16")
top = model(image)[0].softmax(0).topk(3)

print(f"On {model.device}:")
for probability, index in zip(top.values, top.indices, strict=True):
    print(f"{probability:7.1%}  {timm.data.ImageNetInfo().index_to_description(index)}")
