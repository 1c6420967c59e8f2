"""The models that are timed. Their weights are random, so nothing is downloaded."""

from collections.abc import Callable
from functools import partial
from typing import Any

Example = tuple[Any, tuple[Any, ...]]

# Each imports its own libraries, so that only a worker loads them.


def _classifier(name: str, side: int = 224, **settings: Any) -> Example:
    import torch
    import torchvision

    return torchvision.models.get_model(name, **settings), (torch.randn(1, 3, side, side),)


def _bert(tokens: int, **settings: Any) -> Example:
    import torch
    import transformers

    config = transformers.BertConfig(return_dict=False, **settings)
    return transformers.BertModel(config), (torch.randint(0, config.vocab_size, (1, tokens)),)


FULL_SIZE: dict[str, Callable[[], Example]] = {
    "mobilenet_v2": partial(_classifier, "mobilenet_v2"),
    "resnet50": partial(_classifier, "resnet50"),
    "vit_b_16": partial(_classifier, "vit_b_16"),
    "bert_base": partial(_bert, 128),
}
SMALL: dict[str, Callable[[], Example]] = {
    "small_mobilenet": partial(
        _classifier, "mobilenet_v2", 32, inverted_residual_setting=[[1, 16, 1, 1], [6, 24, 2, 2]]
    ),
    "small_bert": partial(
        _bert, 16, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2
    ),
}
MODELS = FULL_SIZE | SMALL
