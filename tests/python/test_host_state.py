"""On the CPU, a cache is written where it lies, and attention reads only its filled part."""

import pytest
import torch
import torch.nn.functional as F
from support import CPU, assert_matches, command, memory_growth, save
from torch import nn

import pumice


class Cached(nn.Module):
    def __init__(self, length=64):
        super().__init__()
        self.register_buffer("cache", torch.randn(1, 2, length, 16))
        self.table = nn.Embedding(10, 16)

    def forward(self, x, at, token):
        self.cache.index_copy_(2, at, x[:, ::3])
        self.cache.index_add_(2, at, x[:, 1::3])
        mask = torch.arange(self.cache.shape[2]) <= at[:, None]
        y = F.scaled_dot_product_attention(x, self.cache, self.cache, mask, enable_gqa=True)
        return y + self.table(token + (y.sum() * 0).long())


def call(at, token=3):
    return torch.randn(1, 6, 2, 16), torch.tensor(at), torch.tensor([token])


def test_a_failed_call_is_taken_back_and_what_was_read_stays_as_it_was():
    module = Cached()
    path = save(module, call([0, 1]))
    model = pumice.load(path, **CPU)
    for at in ([0, 1], [2, 3], [9, 4]):
        before, kept = model.state()["cache"], module.cache.clone()
        with pytest.raises(pumice.Error, match="index 10 is out of range"):
            model(*call(at, token=10))
        assert_matches(model(*(inputs := call(at))), module(*inputs))
        assert_matches(torch.as_tensor(before), kept)
    given = torch.ones(1, 2, 64, 16)
    model.set_state({"cache": given})
    model(*call([0, 1]))
    assert (given == 1).all()
    model.reset()
    inputs = call([5, 6])
    assert_matches(model(*inputs), pumice.load(path, **CPU)(*inputs))


def test_what_lies_beyond_the_mask_is_not_read(tmp_path):
    module, inputs = Cached(), call([0, 1])
    path = save(module, inputs)
    model, poisoned = pumice.load(path, **CPU), module.cache.clone()
    poisoned[:, :, 2:] = torch.nan
    model.set_state({"cache": poisoned})
    assert_matches(model(*inputs), module(*inputs))
    command("plan", path, "--dump-ir", tmp_path, device="cpu")
    assert "reach : float32[1, 2, 3, 2, 16]" in max(tmp_path.glob("*duplicates.txt")).read_text()


def test_an_empty_cache_takes_memory_only_as_it_fills():
    module = Cached(length=1 << 19)
    module.cache.zero_()
    path = save(module, call([0, 1]))
    (growth,) = memory_growth(
        f"model = pumice.load({str(path)!r}, **{CPU});"
        "model(numpy.ones((1, 6, 2, 16), 'f'), numpy.arange(2), numpy.arange(1))"
    )
    assert growth < module.cache.nbytes / 2
    model, other = (pumice.load(path, **CPU) for _ in range(2))
    for inputs in (call([0, 1]), call([2, 3])):
        assert_matches(model(*inputs), module(*inputs))
    assert not other.state()["cache"].any() and not model.instance().state()["cache"].any()
    path.unlink()
