"""`fp16` rounds the operands of products, and notices one that is too large."""

import copy
import math
import pickle
import re
import shlex
import warnings

import pytest
import torch
import torch.nn.functional as F
from support import (
    BASE_TIER_FP16,
    FP16,
    FRAGMENTS,
    MIXED,
    as_module,
    assert_matches,
    check,
    command,
    randomize,
    save,
)
from torch import nn

import pumice

pytestmark = pytest.mark.filterwarnings("error:.*beyond the range of float16")
LOWEST = torch.finfo(torch.float32).min


class With(nn.Module):
    """A function of this module, which holds the given layers and buffers."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if isinstance(part, nn.Module):
                self.add_module(name, randomize(part))
            else:
                self.register_buffer(name, part)

    def forward(self, *args):
        return self.function(self, *args)


def mask_as_input():
    def attend(q, k, v, mask):
        weights = (q @ k.mT / 4 + mask).softmax(-1)
        return weights @ v, weights

    mask = torch.zeros(12, 12)
    mask[4:7], mask[:, 9] = LOWEST, LOWEST
    return attend, *torch.randn(3, 4, 12, 16), mask


def stored_mask():
    mask = torch.zeros(64, 64)
    mask[20:40] = LOWEST
    module = With(
        lambda m, x: (m.layer(x) + m.mask).softmax(-1), layer=nn.Linear(16, 64), mask=mask
    )
    return module, torch.randn(64, 16)


def pixel_coordinates():
    def warp(m, picture):
        rows, columns = torch.meshgrid(torch.arange(8), torch.arange(1920), indexing="ij")
        grid = torch.stack([columns, rows]).float() + m.flow(m.features(picture).relu())
        grid = grid.permute(0, 2, 3, 1) / m.last * 2 - 1
        return F.grid_sample(picture, grid, align_corners=True)

    layers = {"features": nn.Conv2d(3, 8, 1), "flow": nn.Conv2d(8, 2, 1)}
    return With(warp, **layers, last=torch.tensor([1919.0, 7.0])), torch.rand(1, 3, 8, 1920)


def angles(positions, count):
    return torch.arange(positions)[:, None] * 10_000 ** -torch.linspace(0, 1, count)


def rotary_table():
    def rotate(m, x, positions):
        (a, b), angle = m.layer(x).chunk(2, -1), m.table[positions]
        return a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos()

    module = With(rotate, layer=nn.Linear(16, 64), table=angles(4096, 32))
    return module, torch.randn(16, 16), torch.arange(3000, 3016)


def sinusoids():
    def embed(m, time):
        return m.layer(torch.cat([(m.table * time).sin(), (m.table * time).cos()], -1))

    return With(embed, layer=nn.Linear(80, 8), table=angles(600, 40)), torch.tensor(7.3)


def phases():
    def sound(m, x):
        phase = ((200 + m.pitch(x)) / 24000).cumsum(0) * 2 * math.pi
        return (phase * torch.arange(1, 10)).sin().sum(-1)

    return With(sound, pitch=nn.Linear(8, 1)), torch.randn(2400, 8)


def log_mel():
    def transform(m, sound):
        power = F.conv1d(sound, m.basis, stride=160).square().unflatten(1, (2, -1)).sum(1)
        levels = (m.bands @ power).clamp(min=1e-10).log10()
        return levels.maximum(levels.max() - 8)

    turns = torch.arange(48)[:, None] * torch.arange(400) * (2 * math.pi / 400)
    basis = (torch.cat([turns.cos(), turns.sin()]) * torch.hann_window(400))[:, None]
    sound = F.pad(0.001 * torch.randn(1, 1, 1600), (0, 1600))
    return With(transform, basis=basis, bands=0.02 * torch.rand(16, 48)), sound


def squares():
    layers = nn.Conv2d(8, 16, 3), nn.ReLU(), nn.LocalResponseNorm(5)
    return randomize(nn.Sequential(*layers)), 400 * torch.randn(1, 8, 12, 12)


def large_residual_stream():
    def stream(m, x):
        for _ in range(8):
            x = x + 20000 * m.layer(F.rms_norm(x, (32,)))
        return F.rms_norm(x, (32,))

    return With(stream, layer=nn.Linear(32, 32)), torch.randn(6, 32)


def small_steps():
    """The stream is an operand too, and each step is below its last digit as a half."""

    def integrate(m, x):
        x = start = m.start(x)
        for _ in range(12):
            x = x + 1e-4 * m.slope(x)
        return x - start

    return With(integrate, start=nn.Linear(16, 16), slope=nn.Linear(16, 16)), torch.randn(8, 16)


def large_offset_before_a_norm():
    module = With(lambda m, x: m.out(m.norm(m.layer(x) + 3000)), layer=nn.Linear(16, 32))
    module.norm, module.out = nn.LayerNorm(32), nn.Linear(32, 8)
    return module, torch.randn(8, 16)


def tiny_results_scaled_up():
    layers = {"first": nn.Linear(16, 16, bias=False), "second": nn.Linear(16, 16)}

    def rescale(m, x):
        tiny = m.first(x) * 1e-8
        return m.second(tiny / tiny.abs().amax())

    return With(rescale, **layers), torch.randn(8, 16)


def fourier_features():
    module = With(lambda m, x: (x @ m.frequencies).sin(), frequencies=300 * torch.randn(8, 16))
    return module, torch.rand(8, 8)


def extreme_scales_and_shifts():
    def predict(m, x):
        return m.small(x) * m.spread + m.spread, m.large(x) * m.range + m.range

    scales = {"spread": torch.full((8,), 1e-6), "range": torch.full((8,), 1e6)}
    return With(predict, small=nn.Linear(64, 8), large=nn.Linear(64, 8), **scales), torch.randn(
        8, 64
    )


def extreme_scales_of_queries():
    def attend(tiny, huge, k, v):
        return [(q @ k.mT).softmax(-1) @ v for q in (tiny * 1e7, huge / 4e5)]

    q, k, v = torch.randn(3, 2, 9, 16)
    return attend, 3e-8 * q, 1e5 * q, k, v


def codebook():
    def quantise(m, x, codes):
        return x @ m.codes.T, m.codes[codes].sin()

    return With(quantise, codes=900 * torch.randn(32, 16)), torch.randn(8, 16), torch.arange(8)


def positions_that_cancel():
    def differences(m, x):
        y = m.first(x) + m.positions
        return m.second(y[1:] + y[:-1].neg())

    layers = {"first": nn.Linear(16, 16), "second": nn.Linear(16, 16)}
    return With(differences, **layers, positions=300 + torch.rand(16)), torch.randn(9, 16)


def large_values_that_no_product_sees():
    def pool(m, x, padding, wild, stamped):
        pooled = m.first(x).masked_fill(padding, -1e9).amax(1)
        return m.second(pooled), m.second(wild.clamp(-3, 3)), m.second(stamped[:, 1:])

    stamped = torch.randn(8, 17)
    stamped[:, 0] = 1.7e9
    module = With(pool, first=nn.Linear(16, 16), second=nn.Linear(16, 16))
    padding = (torch.arange(5) > 2)[:, None]
    return module, torch.randn(8, 5, 16), padding, 1e6 * torch.randn(8, 16), stamped


KINDS = [
    extreme_scales_and_shifts,
    extreme_scales_of_queries,
    codebook,
    positions_that_cancel,
    large_values_that_no_product_sees,
    mask_as_input,
    stored_mask,
    pixel_coordinates,
    rotary_table,
    sinusoids,
    phases,
    log_mel,
    squares,
    large_residual_stream,
    small_steps,
    large_offset_before_a_norm,
    tiny_results_scaled_up,
    fourier_features,
]


@pytest.mark.parametrize("make", KINDS, ids=lambda make: make.__name__)
def test_what_no_product_reads_keeps_float32(make):
    check(*make(), units=[FP16], tolerance=3e-3)


def test_floats_that_are_made_from_integers_stay_exact():
    def decode(m, x, labels):
        scores = m.layer(x)
        rows = torch.stack([scores[:, 0], labels.float()], -1)
        ranked = rows[scores[:, 0].argsort()][:, 1].long()
        peaks = (scores.argmax(-1) + 96 * 50).float() % 96
        picked = F.one_hot(scores.argmax(-1), 24).float().mT @ labels.float()[:, None]
        return ranked, peaks.long(), picked.long()

    inputs = torch.randn(8, 16), torch.arange(5001, 5009)
    check(With(decode, layer=nn.Linear(16, 24)), *inputs, units=[FP16])


def test_state_keeps_its_precision():
    def accumulate(m, x):
        m.total.add_(m.layer(x))
        m.count.add_(1)
        m.average.mul_(0.999).add_(0.001 * m.layer(x))
        return m.total - 3000, m.layer(x * (m.count - 3000)), m.average - 100

    states = {name: torch.full((8, 8), 3000.0) for name in ("total", "count")}
    module = With(accumulate, layer=nn.Linear(8, 8), average=torch.full((8, 8), 100.0), **states)
    x = torch.randn(8, 8)
    model = pumice.load(save(module, (x,)), **FP16)
    with torch.no_grad():
        for _ in range(100):
            result, expected = model(x), module(x)
    assert_matches(result, expected, 3e-3)


class Bottleneck(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(16, 16, 3, 1, 1, groups=16), nn.Conv2d(16, 16, 1)

    def forward(self, x):
        return (x + self.second(self.first(x).relu())).relu()


def test_features_that_only_reach_products_are_stored_as_halves():
    blocks = [Bottleneck() for _ in range(3)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4)
    module = randomize(nn.Sequential(nn.Conv2d(8, 16, 1), *blocks, *head))
    path = check(module, torch.randn(1, 8, 16, 16), units=[FP16])
    single, half = (
        pumice.plan(path, target="nvidia-hopper", precision=precision).to_dict()["kernels"]
        for precision in ("model", "fp16")
    )
    assert sum(k["bytes"] for k in half) < 0.52 * sum(k["bytes"] for k in single)


def test_a_stream_that_products_read_is_stored_both_ways(tmp_path):
    def block(m, x):
        x = m.norm(x)
        return m.norm(x + m.layer(x))

    module = With(block, norm=nn.LayerNorm(32), layer=nn.Linear(32, 32))
    path = check(module, torch.randn(32, 32), units=[FP16, FRAGMENTS])
    command("plan", path, "--shaders", tmp_path, target="nvidia-hopper", precision="fp16")
    norm, product = ((tmp_path / f"{i}.comp").read_text() for i in (0, 1))
    assert "watch(least_for_store" in norm and "watch(least_for_operand" not in product


def call_with_one_warning(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = call()
    (warning,) = caught
    return result, str(warning.message)


def paths_in(warning):
    return shlex.split(re.search("--fp32-paths (.*)", warning)[1])[0]


def variants_of(model):
    return [kernel["variant"] for kernel in model.plan().to_dict()["kernels"]]


def three_layers():
    return randomize(nn.Sequential(*(nn.Linear(16, 16) for _ in range(3)), nn.LayerNorm(16)))


def large_activation():
    module = three_layers()
    module[0].weight.data *= 1000
    module[1].weight.data /= 1000
    return module, 100, "1"


def large_input():
    module = three_layers()
    module[0].weight.data /= 1000
    return module, 1e5, "0"


def large_copy():
    def block(m, x):
        x = x * x
        return x + m.layer(x)

    return With(block, layer=nn.Linear(16, 16)), 400, "layer"


def large_input_that_is_read_twice():
    return With(lambda m, x: x + m.layer(x), layer=nn.Linear(16, 16)), 1e5, "layer"


def large_keys():
    def attend(m, x):
        return m.inner(x.tanh(), x * x, x.sin())

    inner = With(lambda m, q, k, v: F.scaled_dot_product_attention(q, k, v, scale=1e-6))
    return With(attend, inner=inner), 400, "inner"


def large_picture():
    layers = nn.Unflatten(1, (4, 4)), nn.Conv1d(4, 4, 3, groups=4), nn.Flatten(), nn.LayerNorm(8)
    return randomize(nn.Sequential(*layers)), 1e5, "1"


OVERFLOWS = [
    large_activation,
    large_input,
    large_copy,
    large_input_that_is_read_twice,
    large_keys,
    large_picture,
]


@pytest.mark.parametrize("make", OVERFLOWS, ids=lambda make: make.__name__)
def test_an_operand_beyond_half_moves_its_product_to_float32(make):
    module, scale, expected_paths = make()
    x = torch.randn(24, 16)
    path = save(module, (x,))
    model = pumice.load(path, **FP16)
    assert_matches(model(x), module(x), 1e-2)
    result, warning = call_with_one_warning(lambda: model(x * scale))
    assert_matches(result, module(x * scale), 1e-2)
    assert paths_in(warning) == expected_paths
    assert_matches(model(x * scale), module(x * scale), 1e-2)  # with no second warning

    advised = pumice.load(path, **FP16, fp32_paths=paths_in(warning))
    assert torch.equal(advised(x * scale), result)
    assert variants_of(advised) == variants_of(model)


@pytest.mark.parametrize("options", [FRAGMENTS, BASE_TIER_FP16], ids=["fragments", "base"])
def test_each_tier_notices_one_element_and_promotes_one_product(options):
    module, _, _ = large_activation()
    x = torch.randn(19, 16)
    model = pumice.load(save(module, (x,)), **options)
    before = variants_of(model)
    x[18, 15] = 1000
    result, warning = call_with_one_warning(lambda: model(x))
    assert_matches(result, module(x), 1e-2)
    assert paths_in(warning) == "1"
    if options is FRAGMENTS:
        assert ["cooperative" in name for name in before[:3]] == [True] * 3
        assert ["cooperative" in name for name in variants_of(model)[:3]] == [True, False, True]


def test_the_largest_half_infinities_and_nan_are_no_overflow():
    layers = {"first": nn.Linear(8, 8), "second": nn.Linear(8, 8)}
    module = With(lambda m, x, y: (m.first(x), m.second(y.abs())), **layers)
    x = torch.randn(8, 8)
    x[0, 0], x[1, 1], x[2, 2], x[3, 3] = 65519, -65504, math.inf, math.nan
    check(module, x, x, units=[FP16])


@pytest.mark.parametrize("weights", ["model", "int8"])
def test_a_weight_beyond_half_is_noticed_at_load(weights):
    module = randomize(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)))
    module[1].weight.data *= 1e6
    x = torch.randn(8, 64)
    path = save(module, (x,))
    model, warning = call_with_one_warning(lambda: pumice.load(path, **FP16, weights=weights))
    assert paths_in(warning) == "1"
    assert_matches(model(x), pumice.load(path, compute_units="cpu_only", weights=weights)(x), 1e-2)


def test_overflows_that_hide_each_other_give_one_warning():
    blocks = [
        nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16), nn.LayerNorm(16)) for _ in range(6)
    ]
    module = randomize(nn.Sequential(*blocks))
    for block in module:
        block[0].weight.data = (torch.eye(16) + 0.1 * block[0].weight.data) * 5e4
        block[1].weight.data = torch.eye(16) + 0.1 * block[1].weight.data
    x = torch.randn(8, 16)
    path = save(module, (x,))
    model = pumice.load(path, **FP16)
    result, warning = call_with_one_warning(lambda: model(x))
    assert_matches(result, module(x), 1e-2)
    assert paths_in(warning) == "*.1"
    assert "--fp32-paths '*.1'" in command("check", path, **FP16).stderr
    assert "float16" not in command("check", path, **FP16, fp32_paths="*.1").stderr


def test_a_product_in_no_module_is_named_by_its_op():
    x = torch.randn(8, 8)
    path = save(lambda x: x @ x.T, (x,))
    model = pumice.load(path, **FP16)
    result, warning = call_with_one_warning(lambda: model(x * 1e5))
    assert_matches(result, (x * 1e5) @ (x * 1e5).T)
    assert "aten.matmul" in warning
    assert torch.equal(pumice.load(path, **FP16, fp32_paths=paths_in(warning))(x * 1e5), result)


class Stateful(nn.Module):
    """A counter, an accumulator and a ring, all written before the product that may overflow."""

    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("total", torch.zeros(8, 16))
        self.register_buffer("ring", torch.zeros(512, 16))
        self.layer = nn.Linear(16, 16)

    def forward(self, x, seen):
        slots = (self.count * 8 + torch.arange(8)) % 20
        self.ring.index_add_(0, slots, x)
        self.count.add_(1)
        self.total.add_(x)
        seen.add_(1)
        y = self.layer(torch.sigmoid(self.total) * x * x)
        return y, self.count.clone(), self.total.clone(), self.ring.sum(1)


@pytest.mark.parametrize(
    "placement", [FP16, {**MIXED, "precision": "fp16", "operator_blocklist": "aten.sigmoid"}]
)
def test_a_repeated_call_advances_the_state_once(placement):
    module = randomize(Stateful())
    ours, theirs = torch.zeros(3), torch.zeros(3)
    model = pumice.load(save(copy.deepcopy(module), (torch.randn(8, 16), ours)), **placement)
    with torch.no_grad(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for scale in (1, 1, 1, 400, 1, 400):
            x = scale * torch.randn(8, 16)
            result, expected = model(x, ours), module(x, theirs)
            assert_matches(result[0], expected[0], 1e-2)
            assert_matches((result[1:], ours), (expected[1:], theirs))
        assert len(caught) == 1
        assert_matches(pickle.loads(pickle.dumps(model))(x, ours)[1:], module(x, theirs)[1:])


def test_an_overflow_in_the_body_of_a_loop():
    def repeat(m, x):
        def step(i, x):
            return i + 1, m.layer(x) * 100

        return torch._higher_order_ops.while_loop(lambda i, x: i < 4, step, (torch.tensor(0), x))[1]

    module = as_module(With(repeat, layer=nn.Linear(8, 8))).requires_grad_(False)
    x = torch.randn(8, 8)
    model = pumice.load(save(module, (x,)), **FP16)
    result, _ = call_with_one_warning(lambda: model(x))
    assert_matches(result, module(x), 1e-2)


def test_a_path_that_matches_nothing_is_reported():
    path = save(three_layers(), (torch.randn(2, 16),))
    with pytest.warns(UserWarning, match='"nine" in fp32_paths matches no op'):
        pumice.plan(path, **FP16, fp32_paths="0,nine")
