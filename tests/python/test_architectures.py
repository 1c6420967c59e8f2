"""Shrunken stock architectures, saved plain and decomposed. None may leave an op to the CPU."""

import os

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers as hf
from op_cases import LSTM_BATCH
from support import CPU, FP16, GPU, check, randomize
from torch import nn
from torch.utils._pytree import tree_leaves
from torchvision import models
from torchvision.models.regnet import BlockParams
from torchvision.models.segmentation.deeplabv3 import DeepLabHead, DeepLabV3
from torchvision.models.video import resnet as video

import pumice

FULL = os.environ.get("PUMICE_TEST_FULL") == "1"
# A software driver takes long to compile each kernel, so by default only these run on Vulkan.
ALWAYS_ON_VULKAN = ("llama", "lstm", "unet")
ARCHITECTURES = {}


def architecture(make):
    """`make` gives a module, then its keyword or positional inputs."""
    ARCHITECTURES[make.__name__] = make
    return make


class Tensors(nn.Module):
    """Calls a model by keyword, and gives the tensors of its result."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        result = self.model(**dict(zip(self.names, inputs, strict=True)))
        return [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def by_keyword(model, **inputs):
    return Tensors(model, list(inputs)), *inputs.values()


def image(side=32):
    return torch.randn(1, 3, side, side)


def text(length=9, batch=2):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, length - 3 :] = 0
    return {"input_ids": torch.randint(3, 99, (batch, length)), "attention_mask": mask}


TRANSFORMER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
DECODER = {
    **TRANSFORMER,
    "vocab_size": 99,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "use_cache": False,
}
SEQUENCE_TO_SEQUENCE = {
    "d_model": 32,
    **{
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 48)]
    },
}


@architecture
def mobilenet_v3():
    return models.mobilenet_v3_small(num_classes=10, width_mult=0.5), image(64)


@architecture
def efficientnet():
    sizes = {"channel_multiplier": 0.25, "depth_multiplier": 0.3, "pad_type": "same"}
    return timm.models.efficientnet._gen_efficientnet(
        "efficientnet_b0", num_classes=10, **sizes
    ), image(50)


@architecture
def convnext():
    stage = models.convnext.CNBlockConfig
    return models.ConvNeXt([stage(16, 24, 1), stage(24, None, 2)], num_classes=10), image()


@architecture
def swin():
    return models.SwinTransformer([4, 4], 16, [2, 2], [2, 4], [4, 4], num_classes=10), image(40)


@architecture
def shufflenet():
    return models.ShuffleNetV2([2, 2, 1], [8, 16, 24, 32, 48], num_classes=10), image(64)


@architecture
def densenet():
    return models.DenseNet(8, (3, 2), 16, 2, num_classes=10), image()


@architecture
def regnet():
    blocks = BlockParams([1, 2], [16, 32], [8, 8], [1.0, 1.0], [2, 2], se_ratio=0.25)
    return models.RegNet(blocks, num_classes=10), image()


@architecture
def deeplab_v3():
    resnet = models.ResNet(
        models.resnet.Bottleneck,
        [1, 1, 1, 1],
        width_per_group=8,
        replace_stride_with_dilation=[True, True, True],
    )
    backbone = models._utils.IntermediateLayerGetter(resnet, {"layer2": "out"})
    return by_keyword(DeepLabV3(backbone, DeepLabHead(512, 5, (2, 4))), x=image())


@architecture
def r3d():
    model = video.VideoResNet(video.BasicBlock, [video.Conv3DSimple] * 4, [1] * 4, video.BasicStem)
    model.layer3, model.layer4, model.fc = nn.Identity(), nn.Identity(), nn.Linear(128, 10)
    return model, torch.randn(1, 3, 4, 16, 16)


@architecture
def distilbert():
    config = hf.DistilBertConfig(vocab_size=99, dim=32, hidden_dim=48, n_layers=2, n_heads=2)
    return by_keyword(hf.DistilBertModel(config), **text())


@architecture
def gpt2():
    config = hf.GPT2Config(vocab_size=99, n_embd=32, n_layer=2, n_head=2, use_cache=False)
    # PyTorch fails to decompose this model's attention for a larger batch.
    return by_keyword(hf.GPT2LMHeadModel(config), **text(batch=1))


@architecture
def llama():
    return by_keyword(hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)), **text())


@architecture
def qwen3():
    return by_keyword(hf.Qwen3ForCausalLM(hf.Qwen3Config(**DECODER)), **text())


@architecture
def t5():
    config = hf.T5Config(
        vocab_size=99, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=2, use_cache=False
    )
    return by_keyword(
        hf.T5ForConditionalGeneration(config), **text(24), decoder_input_ids=text(5)["input_ids"]
    )


@architecture
def whisper():
    tokens = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    config = hf.WhisperConfig(
        vocab_size=99,
        num_mel_bins=16,
        max_source_positions=20,
        use_cache=False,
        **tokens,
        **SEQUENCE_TO_SEQUENCE,
    )
    model = hf.WhisperForConditionalGeneration(config)
    return by_keyword(
        model, input_features=torch.randn(2, 16, 40), decoder_input_ids=text(5)["input_ids"]
    )


@architecture
def wav2vec2():
    front = {"conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
    positions = {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    config = hf.Wav2Vec2Config(**TRANSFORMER, **front, **positions)
    return by_keyword(hf.Wav2Vec2ForCTC(config), input_values=torch.randn(1, 400))


@architecture
def dinov2():
    config = hf.Dinov2Config(**TRANSFORMER, image_size=40, patch_size=8)
    return by_keyword(hf.Dinov2Model(config), pixel_values=image())


@architecture
def detr():
    backbone = hf.ResNetConfig(
        embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], out_features=["stage2"]
    )
    config = hf.DetrConfig(backbone_config=backbone, num_queries=5, **SEQUENCE_TO_SEQUENCE)
    return by_keyword(hf.DetrForObjectDetection(config), pixel_values=image())


@architecture
def clip():
    config = hf.CLIPConfig(
        text_config={**TRANSFORMER, "vocab_size": 99, "bos_token_id": 1, "eos_token_id": 2},
        vision_config={**TRANSFORMER, "image_size": 32, "patch_size": 8},
        projection_dim=16,
    )
    return by_keyword(hf.CLIPModel(config), **text(), pixel_values=image())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(inputs, outputs):
            return nn.Sequential(
                nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(2, outputs), nn.SiLU()
            )

        self.down, self.middle, self.bottom = block(3, 8), block(8, 16), block(16, 16)
        self.up, self.last = nn.ConvTranspose2d(32, 8, 2, stride=2), block(16, 4)

    def forward(self, x):
        fine = self.down(x)
        coarse = self.middle(F.max_pool2d(fine, 2))
        bottom = F.interpolate(self.bottom(F.avg_pool2d(coarse, 2)), scale_factor=2)
        return self.last(torch.cat([fine, self.up(torch.cat([coarse, bottom], 1))], 1))


@architecture
def unet():
    return UNet(), image(16)


@architecture
def lstm():
    return nn.LSTM(8, 16, 2, batch_first=True), torch.randn(LSTM_BATCH, 5, 8)


@architecture
def transformer_encoder():
    layer = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return by_keyword(
        model, src=torch.randn(2, 9, 32), src_key_padding_mask=text()["attention_mask"] == 0
    )


@pytest.mark.parametrize("form", ["plain", "decomposed"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture(name, form):
    module, *inputs = ARCHITECTURES[name]()
    units = [CPU, GPU, FP16] if FULL else [CPU]
    if not FULL and name in ALWAYS_ON_VULKAN and form == "plain":
        units.append(GPU)
    path = check(randomize(module), *inputs, units=units, decompose=form == "decomposed")
    summary = pumice.plan(path, target="nvidia-hopper").to_dict()["summary"]
    assert (summary["cpu"], summary["unsupported"]) == (0, 0)
