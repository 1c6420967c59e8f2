"""Random ops: their distributions, and when they repeat."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import CPU, GPU, assert_matches, command, save
from torch import distributions, nn
from torch._higher_order_ops import scan

import pumice

COUNT = 20_000


def filled(method, *settings):
    return lambda x: getattr(x.clone(), method)(*settings)


DRAWS = {
    "rand": lambda x: torch.rand(x.shape),
    "rand_half": lambda x: torch.rand_like(x.bfloat16()),
    "randn": torch.randn_like,
    "randn_complex": lambda x: torch.randn(x.shape, dtype=torch.cfloat).abs(),
    "normal": lambda x: torch.normal(x + 2, 3.0),
    "uniform": filled("uniform_", -2, 5),
    "exponential": filled("exponential_", 2.5),
    "cauchy": filled("cauchy_", 1, 2),
    "log_normal": filled("log_normal_", 0.5, 0.7),
    "geometric": filled("geometric_", 0.2),
    "random": filled("random_", 7),
    "randint": lambda x: torch.randint(-3, 10, x.shape),
    "randint_wide": lambda x: torch.randint(2**50, x.shape),
    "bernoulli": lambda x: torch.bernoulli(x + 0.3),
    "poisson": lambda x: torch.poisson(x + 3.5),
    "poisson_high": lambda x: torch.poisson(x + 60),
    "gamma": lambda x: torch._standard_gamma(x + 2.5),
    "gamma_low": lambda x: torch._standard_gamma(x + 0.3),
    "beta": lambda x: distributions.Beta(x + 2, x + 5, validate_args=False).sample(),
    "beta_low": lambda x: distributions.Beta(x + 0.01, x + 0.01, validate_args=False).sample(),
    "gumbel": lambda x: F.gumbel_softmax(x.view(-1, 2))[:, 0],
    "rrelu": lambda x: F.rrelu(x - 1, training=True),
    "choice": lambda x: torch.multinomial(x[:, None] + torch.tensor([0.1, 0, 0.6, 0.3]), 1),
    "choices": lambda x: torch.multinomial(x[:5] + torch.tensor([0, 2, 0, 5, 1]), COUNT, True),
    "second": lambda x: torch.multinomial(x[:, None] + torch.tensor([1, 0, 6, 3.0]), 2)[:, 1],
    "dropout": lambda x: F.dropout(x + 1, 0.3),
    "channels": lambda x: F.dropout1d(x.view(1, -1, 2) + 1, 0.6).sum(2),
    "alpha": lambda x: F.alpha_dropout(x + 1, 0.2, True),
}


def distance(a, b):
    """Kolmogorov and Smirnov's, between two samples, in units of its usual size."""
    a, b = (x.flatten().double().round(decimals=5).sort().values for x in (a, b))
    both = torch.cat([a, b])
    below = [torch.searchsorted(x, both, right=True) / len(x) for x in (a, b)]
    return (below[0] - below[1]).abs().max() * math.sqrt(len(a) * len(b) / len(both))


def test_distributions_are_pytorchs_and_both_back_ends_agree():
    def draw_all(x):
        return {name: draw(x) for name, draw in DRAWS.items()}

    x = torch.zeros(COUNT)
    path = save(draw_all, (x,))
    with pytest.warns(UserWarning, match=r"dropout.*model\.eval\(\)"):
        gpu, cpu = (pumice.load(path, seed=3, **options)(x) for options in (GPU, CPU))
    for name, theirs in draw_all(x).items():
        ours = gpu[name]
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), name
        assert distance(ours, theirs) < 2, name  # by chance, once in 1,500 times
        is_alike = torch.isclose(ours.double(), cpu[name].double(), 1e-3, 1e-5)
        assert is_alike.double().mean() > 0.999, name
    assert gpu["rand_half"].max() < 1 and set(gpu["choices"].tolist()) == {1, 3, 4}
    assert 1 not in gpu["choice"] and 1 not in gpu["second"]


def noisy(x):
    return x + torch.randn_like(x), torch.randn_like(x), torch.randperm(x.shape[0])


def test_numbers_are_independent_and_follow_the_seed(tmp_path):
    x = torch.zeros(COUNT)
    path = save(noisy, (x,))
    model = pumice.load(path, seed=7, **GPU)
    first, second = model(x), model(x)
    rows = torch.stack(
        [first[0], first[1], second[0], second[1], first[0].roll(1), first[2].float()]
    )
    assert (torch.corrcoef(rows) - torch.eye(len(rows))).abs().max() < 4.5 / math.sqrt(COUNT)
    assert first[2].sort().values.equal(torch.arange(COUNT))

    with pytest.raises(pumice.Error):
        model(x[1:])  # which must not count
    other = model.instance()
    assert_matches([other(x), other(x), other(x)], [first, second, model(x)])
    model.reset()
    assert_matches(model(x), first)
    unseeded = [pumice.load(path, **options)(x)[0] for options in (CPU, CPU, {**CPU, "seed": 8})]
    assert not any(a.allclose(b) for a, b in zip(unseeded, [*unseeded[1:], first[0]], strict=True))
    np.save(file := tmp_path / "x.npy", x.numpy())
    shown = [command("run", path, "-i", file, "--seed", seed, **GPU).stdout for seed in (1, 1, 2)]
    assert shown[0] == shown[1] != shown[2]
    command("check", path, **GPU)
    command("bench", path, "--seconds", 0.1, **GPU)
    with pytest.raises(pumice.Error, match="seed must be a whole number from 0"):
        pumice.load(path, seed=-1)


def test_each_step_of_a_loop_draws_anew():
    def walk(x):
        def step(place, _):
            return place + 1, torch.rand_like(place)

        return scan(step, x[0].clone(), x)[1]

    x = torch.zeros(5, 50)
    path = save(walk, (x,))
    gpu, cpu = (pumice.load(path, seed=1, **options)(x) for options in (GPU, CPU))
    assert gpu.equal(cpu) and len(gpu.unique()) == x.numel()


@pytest.mark.parametrize("weights", [[0.0, 0, 0], [1, -1, 1.0], [1, math.nan, 1]])
def test_bad_probabilities_are_refused(weights):
    path = save(lambda p: torch.multinomial(p, 1), (torch.ones(3),))
    with pytest.raises(pumice.Error, match="probabilities"):
        pumice.load(path, **GPU)(torch.tensor(weights))


class Sampler(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        return self.layer(x) + torch.randn_like(x)


@pytest.mark.parametrize("route", ["accelerate", "backend"])
@torch.no_grad()
def test_modules_follow_manual_seed(route):
    torch.compiler.reset()
    module, x = Sampler().eval(), torch.randn(500, 8)
    plain = module.layer(x)
    if route == "accelerate":
        pumice.accelerate(module, **GPU)
    else:
        module = torch.compile(module, backend="pumice", options=GPU)

    def two_calls(seed):
        torch.manual_seed(seed)
        return torch.stack([module(x), module(x)])

    first = two_calls(1)
    assert first.equal(two_calls(1)) and not first.allclose(two_calls(2))
    assert not first[0].allclose(first[1]) and distance(first - plain, torch.randn(8000)) < 2


@torch.no_grad()
def test_a_seed_inside_forward_is_followed_or_refused():
    class Seeded(Sampler):
        def forward(self, x):
            torch.manual_seed(7)
            return super().forward(x)

    torch.compiler.reset()
    module, x = Seeded().eval(), torch.randn(3, 8)
    with pytest.raises(pumice.Error, match="changes PyTorch's seed"):
        pumice.compile(module, x, **CPU)
    pumice.accelerate(module, **CPU)
    with pytest.warns(UserWarning, match="through Dynamo"):
        assert module(x).equal(module(x))
