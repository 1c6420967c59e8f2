"""Sizes that depend on data stay on the GPU, whatever they turn out to be."""

import pytest
import torch
import torch.nn.functional as F
from support import (
    BASE_TIER,
    CPU,
    FRAGMENTS,
    GPU,
    assert_matches,
    command,
    randomize,
    save,
    tolerance_for,
)
from torch import nn

import pumice

DYNAMIC = torch.export.Dim.DYNAMIC


def with_share(share, rows=300):
    """Rows of which about this share starts with a positive number."""
    x = torch.randn(rows, 16)
    x[:, 0] = torch.rand(rows) - 1 + share
    return x


def chosen(x):
    return x[x[:, 0] > 0]


def attended(x):
    keys = chosen(x)
    return (x @ keys.mT / 4).softmax(-1) @ keys


def twice(x):
    rows = chosen(x)
    rest = rows[rows[:, 1] > 0]
    return rest.cumsum(0), torch.cat([rows, rest]).exp(), rest[:, 2].sort().values


def written(x):
    y = x.clone()
    y[x[:, 0] > 0] = chosen(x).softmax(1)
    return y, x.index_add(0, (x[:, 0] > 0).nonzero()[:, 0], chosen(x))


def rest_of(x):
    count = (x[:, 0] > 0).sum().item()
    torch._check(count >= 0)
    torch._check(count <= x.shape[0])
    return x[count:].exp().sum(1), x.narrow(0, 0, count).sin().T, torch.arange(count) * count


def counts_of(x):
    return (x[:, 0] * 3).clamp(min=0).ceil().long()


def written_to_copies(x):
    # With fewer than three, eager would need none of the copies.
    mask = (x[:, 0] > 0) | (torch.arange(x.shape[0]) < 3)
    rows, columns = x[mask], x.T[:, mask]
    for copy in (rows[:, :2].contiguous(), rows.T.reshape(-1), columns[:, 1:].flatten()):
        copy.zero_()
    for view in (rows.reshape(-1), rows[:, 2:].reshape(-1, 7, 2), columns[3:].flatten()):
        view.add_(1)
    return rows, columns


def regrouped(x):
    return torch.cat([chosen(x), x[x[:, 0] <= 0]]) + x, x[(x[:, 0] > 0).sum().item() :] * 2


FUNCTIONS = {
    "copies": written_to_copies,
    "regrouped": regrouped,
    "nonzero": lambda x: ((x * (x[:, :1] > 0)).nonzero(), *torch.where(x[:, 0] > 0)),
    "masked_select": lambda x: x.masked_select(x[:, :1].expand_as(x) > 0).tanh(),
    "reductions": lambda x: (chosen(x).sum(0), chosen(x).mean(), chosen(x).softmax(0)),
    "products": lambda x: (chosen(x) @ x.T, chosen(x).T @ chosen(x), chosen(x) @ chosen(x).T),
    "attention": attended,
    "twice": twice,
    "written": written,
    "item": rest_of,
    "unique": lambda x: torch.unique(counts_of(x), return_inverse=True, return_counts=True),
    "unique_rows": lambda x: torch.unique(chosen(x)[:, :3].round(), dim=0, return_counts=True),
    "consecutive": lambda x: torch.unique_consecutive(counts_of(x), True, True),
    "bincount": lambda x: (
        counts_of(x).bincount(minlength=2),
        counts_of(x).bincount(x[:, 1]),
        counts_of(chosen(x)).bincount(),
    ),
    "repeats": lambda x: x.repeat_interleave(counts_of(x), 0) + 1,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_counts_from_none_to_all(name):
    function = FUNCTIONS[name]
    path = save(function, (with_share(0.5),), dynamic_shapes=({0: DYNAMIC},))
    calls = [with_share(0.1), with_share(1), with_share(0), with_share(0.6, 777), with_share(0.01)]
    for options in (GPU, CPU, *([FRAGMENTS] if name in ("products", "attention") else [])):
        model = pumice.load(path, **options)
        for x in calls:
            try:
                expected = function(x)
            except (IndexError, RuntimeError):
                continue  # PyTorch has no result for some empty inputs.
            assert_matches(model(x), expected, tolerance_for(options))


def test_only_the_count_comes_back():
    layer = randomize(nn.Linear(16, 8))
    path = save(nn.Sequential(_Chosen(), layer), (with_share(0.5),))
    plan = pumice.plan(path, **GPU).to_dict()
    downloads = [step["bytes"] for step in plan["timeline"] if step["kind"] == "download"]
    assert len(downloads) == 2 and downloads[0] <= 8
    x = with_share(0.9)
    for options in (GPU, BASE_TIER):
        model = pumice.load(path, **options)
        result = model.on_device(model.to_device(x))
        assert_matches(result.__array__(), layer(chosen(x)))
        assert model.on_device(with_share(0)).shape == (0, 8)
    for tool in ("check", "profile"):
        command(tool, path, **GPU)


class _Chosen(nn.Module):
    def forward(self, x):
        return chosen(x)


class _Cached(nn.Module):
    """It writes its cache before it counts, and again after."""

    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(4096, 16))
        self.register_buffer("steps", torch.zeros(1, dtype=torch.long))

    def forward(self, x, last):
        self.cache.index_add_(0, self.steps, x[:1])
        self.steps += 1
        rows = (x[:, 0] > 0).nonzero()[:, 0]
        self.cache.index_add_(0, rows, x[rows])
        return self.cache[rows + last].sum(0)


def test_a_call_that_starts_over_or_fails_changes_a_cache_once_or_not_at_all():
    eager, zero = _Cached(), torch.tensor(0)
    path = save(_Cached(), (with_share(0.5, 600), zero))
    model = pumice.load(path, **GPU)
    kernels = model.plan().to_dict()["kernels"]
    assert max(kernel["bytes"] for kernel in kernels) < eager.cache.nbytes
    for share in (0.1, 1, 0, 0.5):
        x = with_share(share, 600)
        assert_matches(model(x, zero), eager(x, zero))
        with pytest.raises(pumice.Error, match="out of range"):
            model(with_share(0.7, 600), torch.tensor(4000))
    assert_matches(torch.as_tensor(model.state()["cache"]), eager.cache)


@pytest.mark.parametrize("options", [GPU, CPU])
def test_sizes_from_data_never_reach_outside_a_tensor(options):
    def window(x, bounds):
        start, length = bounds.tolist()
        torch._check(start >= 0)
        torch._check(length >= 0)
        y = x + 1
        y.narrow(0, start, length).mul_(2)
        return y, x.exp().as_strided((length,), (2,), start).cos()

    x = torch.randn(40)
    model = pumice.load(save(window, (x, torch.tensor([1, 3]))), **options)
    for bounds in ([30, 11], [0, 21], [-1, 2], [3, -1], [2**40, 1], [1, 2**62], [41, 0]):
        with pytest.raises(pumice.Error):
            model(x, torch.tensor(bounds))
        assert_matches(model(x, torch.tensor([7, 12])), window(x, torch.tensor([7, 12])))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda n: torch.ones(3).repeat_interleave(n), "must not be negative"),
        (torch.bincount, "must not be negative"),
    ],
)
def test_negative_counts_are_refused(function, message):
    path = save(function, (torch.tensor([1, 2, 3]),))
    for options in (GPU, CPU):
        with pytest.raises(pumice.Error, match=message):
            pumice.load(path, **options)(torch.tensor([1, -2, 3]))


def test_a_count_that_must_equal_a_size_is_checked():
    def weighted(ids, weights):
        counts = ids.bincount(minlength=4).float()
        return counts * weights, torch.stack([counts, weights]), counts.view(2, 2) @ weights[:2]

    ids, weights = torch.tensor([0, 3, 3, 1]), torch.randn(4)
    repeats = save(lambda n: weights[:3].repeat_interleave(n), (ids[:3],))
    for options in (GPU, CPU):
        model = pumice.load(save(weighted, (ids, weights)), **options)
        assert_matches(model(ids, weights), weighted(ids, weights))
        with pytest.raises(pumice.Error, match="break a condition"):
            model(ids + 1, weights)
        with pytest.raises(pumice.Error, match="is no size here"):
            pumice.load(repeats, **options)(torch.tensor([2**63 - 1, 2**63 - 1, 4]))


def test_an_item_of_any_magnitude_is_a_number():
    def shifted(x):
        return x + x[1].item()

    x = torch.tensor([1, 2**50, 3])
    assert_matches(pumice.load(save(shifted, (x,)), **GPU)(x), shifted(x))


def test_a_size_that_the_host_rounds_leaves_its_ops_on_the_gpu():
    def resized(x):
        return F.interpolate(x, scale_factor=0.3, mode="bilinear")

    path = save(resized, (torch.randn(1, 2, 40, 50),), dynamic_shapes=({2: DYNAMIC, 3: DYNAMIC},))
    model = pumice.load(path, **GPU)
    for x in (torch.randn(1, 2, 33, 70), torch.randn(1, 2, 90, 10)):
        assert_matches(model(x), resized(x))
