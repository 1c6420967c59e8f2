"""Models for a build for another system to run, with PyTorch's results."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import torch


@dataclasses.dataclass
class Case:
    model: Path
    input: Path
    expected: np.ndarray

    def assert_gave(self, file, tolerance=1e-4):
        got = np.load(file)
        assert (got.shape, got.dtype) == (self.expected.shape, self.expected.dtype)
        error = np.linalg.norm(got - self.expected) / np.linalg.norm(self.expected)
        print(f"{self.model.name}: relative error {error:.1e}")
        assert error <= tolerance


def resnet():
    import torchvision

    module = torchvision.models.resnet18()
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.running_mean.normal_(0, 0.1)
            layer.running_var.uniform_(0.5, 1.5)
    return module, torch.randn(1, 3, 64, 64)


class Encoder(torch.nn.Module):
    def __init__(self):
        import transformers

        super().__init__()
        config = transformers.BertConfig(
            vocab_size=1000,
            hidden_size=128,
            num_hidden_layers=2,
            num_attention_heads=2,
            intermediate_size=512,
            initializer_range=0.1,
        )
        self.bert = transformers.BertModel(config)

    def forward(self, ids):
        return self.bert(ids).last_hidden_state


def bert():
    return Encoder(), torch.randint(1000, (2, 24))


@pytest.fixture(scope="session")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "私の モデル"
    folder.mkdir()
    torch.manual_seed(0)
    made = {}
    for make in (resnet, bert):
        module, x = make()
        stem = folder / f"{make.__name__} 模型"
        with torch.no_grad():
            case = Case(
                stem.with_suffix(".pt2"), stem.with_suffix(".npy"), module.eval()(x).numpy()
            )
        torch.export.save(torch.export.export(module, (x,)), case.model)
        np.save(case.input, x.numpy())
        made[make.__name__] = case
    return made
