"""Any kernel with much work fills the whole GPU, and no cost grows faster than the job."""

import re
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import (
    BASE_TIER,
    CPU,
    FP16,
    FRAGMENTS,
    GPU,
    assert_matches,
    check,
    command,
    kernels_of,
    randomize,
    save,
)
from torch import nn

import pumice

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))
import census
from zoo import ZOO

LARGE = {"target": "nvidia-hopper"}
HALF_THE_CORES = 66
MEGABYTES = 2.5e6


def assert_fills_the_gpu(path, **options):
    kernels = kernels_of(path, **LARGE, **options)
    assert kernels
    idle = [k for k in kernels if k["bytes"] > MEGABYTES and k["workgroups"] < HALF_THE_CORES]
    assert [(k["variant"], k["workgroups"], k["bytes"]) for k in idle] == []


@pytest.mark.parametrize("case", census.cases(), ids=lambda case: case.name)
def test_each_family_of_ops_fills_the_gpu(case):
    assert_fills_the_gpu(save(case.function, case.inputs()))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The tensor attributes")
@pytest.mark.parametrize("name", ZOO)
def test_each_class_of_model_fills_the_gpu(name):
    module, inputs = ZOO[name](1)
    assert_fills_the_gpu(save(module, inputs), precision="fp16")


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.scaled_dot_product_attention, [(1, 8, 1, 128), (1, 8, 32768, 128), (1, 8, 32768, 128)]),
        (lambda a, b: a @ b.T, [(48, 30_001), (40, 30_001)]),
        (lambda a, b: a @ b.mT, [(2, 3, 200_000), (2, 20, 200_000)]),
        (lambda a, b: a.mT @ b, [(1, 5, 65536, 32)] * 2),
        (
            F.scaled_dot_product_attention,
            [(1, 40, 16, 128), (1, 40, 8192, 128), (1, 40, 8192, 128)],
        ),
        (F.scaled_dot_product_attention, [(1, 1, 1, 128), (1, 1, 65536, 128), (1, 1, 65536, 128)]),
        (lambda x: x.softmax(1), [(32, 32_000)]),
        (lambda x: x.cumsum(1), [(24, 16_000)]),
        (nn.GroupNorm(32, 960), [(1, 960, 32, 32)]),
        (nn.Linear(25_000, 512), [(6, 25_000)]),
    ],
)
def test_few_results_of_much_work_fill_the_gpu(function, shapes):
    path = save(function, [torch.empty(shape) for shape in shapes])
    assert_fills_the_gpu(path)
    assert_fills_the_gpu(path, precision="fp16")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("rows", "depth"), [(1, 60_000), (20, 30_016)])
def test_a_deep_layer_with_few_outputs_is_split(rows, depth, dtype):
    layer, x = randomize(nn.Linear(depth, 10)).to(dtype), torch.randn(rows, depth, dtype=dtype)
    path = check(layer, x, units=[GPU, FP16])
    for weights in ("model", "int8", "int4"):
        assert kernels_of(path, **GPU, weights=weights)[0]["workgroups"] >= 8
        command("check", path, **GPU, weights=weights)
        command("check", path, **FP16, weights=weights)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("depth", [12_288, 32_768, 20_001])
def test_shares_that_cancel_are_not_rounded(depth, dtype):
    a = torch.randint(8, 13, (16, depth)).to(dtype)
    b = torch.full((depth, 16), 9, dtype=dtype)
    b[depth // 2 :] *= -1
    path = check(torch.matmul, a, b, units=[GPU, FRAGMENTS])
    assert len(kernels_of(path, **GPU)) == 2


def test_runs_add_little_to_the_weights():
    layer = nn.Linear(4608, 512)
    summary = pumice.plan(save(layer, (torch.empty(1, 4608),)), **LARGE).to_dict()["summary"]
    assert summary["dispatches"] == 2 and summary["weight_bytes"] < 1.05 * layer.weight.nbytes


def test_a_large_result_of_a_scatter_is_not_widened():
    inputs = [torch.empty(rows, 128, dtype=torch.uint8) for rows in (300_000, 80_000)]
    path = save(lambda x, y, at: x.index_add(0, at, y), [*inputs, torch.arange(80_000)])
    assert pumice.plan(path, target="android-baseline").to_dict()["summary"]["cpu"] == 0


def test_a_tiny_result_of_a_deep_product_is_right():
    check(lambda a, b: a @ b.T, torch.randn(3, 90_001), torch.randn(5, 90_001), units=[GPU, FP16])


@pytest.mark.parametrize(
    "view",
    [
        lambda x: F.pad(x, (3, 2, 1, 3), "reflect"),
        lambda x: F.pad(x, (1, 1)),
        lambda x: F.pixel_unshuffle(x, 2),
        lambda x: x.permute(0, 2, 3, 1),
        lambda x: F.interpolate(x, scale_factor=2),
    ],
)
def test_the_gpu_makes_an_output_that_rearranges(view):
    for function in (view, lambda x: view(x.relu())):
        path = check(function, torch.randn(1, 4, 70, 72), units=[GPU, BASE_TIER])
        (*_, last) = kernels_of(path, **GPU)
        assert last["bytes"] >= 4 * (4 * 70 * 72 + view(torch.empty(1, 4, 70, 72)).numel())


def test_an_output_that_only_repeats_or_slices_crosses_no_more_than_it_must():
    x = torch.randn(200, 200)
    assert kernels_of(check(lambda x: x[50:], x), **GPU) == []
    (kernel,) = kernels_of(check(lambda x: x.relu().expand(9, 200, 200), x), **GPU)
    assert kernel["bytes"] == 2 * x.nbytes


@pytest.mark.parametrize(
    "resample",
    [
        lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
        lambda x: F.interpolate(x, (23, 31), mode="bicubic"),
        lambda x: F.grid_sample(x, x[:, :2].tanh().permute(0, 2, 3, 1), align_corners=False),
    ],
)
def test_resampling_between_convolutions_moves_whole_vectors(resample, tmp_path):
    first, last = randomize(nn.Conv2d(3, 32, 1)), randomize(nn.Conv2d(32, 8, 3))

    class Model(nn.ModuleList):
        def forward(self, x):
            return self[1](resample(self[0](x)))

    path = check(Model([first, last]), torch.randn(1, 3, 12, 14), units=[GPU])
    command("plan", path, "--shaders", tmp_path, **LARGE)
    index = max(i for i, k in enumerate(kernels_of(path, **LARGE)) if k["variant"] == "elementwise")
    main = (tmp_path / f"{index}.comp").read_text().rpartition("void main")[2]
    assert main.count("_16[") > max(4, main.count("_4["))


@pytest.mark.parametrize(
    "window",
    [
        randomize(nn.Conv2d(3, 3, 7, padding=3, groups=3)),
        nn.AvgPool2d(5, 1, 2),
        nn.MaxPool2d(3, 2, 1),
    ],
)
def test_threads_take_whole_windows_of_a_planar_picture(window):
    check(window, torch.randn(1, 3, 21, 24), units=[GPU, BASE_TIER])
    (kernel,) = kernels_of(save(window, (torch.empty(1, 3, 1024, 1024),)), **LARGE)
    assert "in rows" in kernel["problem"] and kernel["variant"].endswith(("x1", "x2"))


@pytest.mark.parametrize(
    ("reduction", "dtype", "bins"),
    [
        ("sum", torch.float32, 5),
        ("mean", torch.float32, 300),
        ("amax", torch.float32, 5),
        ("amin", torch.int8, 5),
        ("sum", torch.int32, 5),
        ("sum", torch.int64, 5),
        ("sum", torch.uint8, 20_000),
        ("sum", torch.float16, 100),
    ],
)
def test_crowded_updates_are_dealt_out_among_copies(reduction, dtype, bins, tmp_path):
    def combine(base, index, updates):
        return base.scatter_reduce(0, index, updates, reduction)

    base, updates = ((torch.rand(n, 3) * 100).to(dtype) for n in (bins, 25_001))
    index = torch.randint(bins, updates.shape)
    path = check(combine, base, index, updates, units=[GPU, BASE_TIER])
    command("plan", path, "--dump-ir", tmp_path, **GPU)
    (spread,) = tmp_path.glob("*spread_scatters*")
    assert re.search(rf"= scatter .* : (float32|int32|int64)\[\d+, {bins}, 3\]", spread.read_text())
    index[17, 1] = bins
    with pytest.raises(pumice.Error, match=f"index {bins} is out of range for a size of {bins}"):
        pumice.load(path, **GPU)(base, index, updates)


def test_the_copies_follow_the_sizes_of_each_call():
    def inputs(nodes, edges):
        hub = torch.randint(nodes, (edges,)).where(torch.rand(edges) < 0.5, 1)
        return torch.randn(nodes, 4), hub, torch.rand(edges, 4)

    def add(x, index, messages):
        return x.index_add(0, index, messages)

    nodes, edges = torch.export.Dim("nodes"), torch.export.Dim("edges")
    path = save(add, inputs(9, 20_000), dynamic_shapes=[{0: nodes}, {0: edges}, {0: edges}])
    assert any(kernel["variant"].startswith("rows") for kernel in kernels_of(path, **GPU))
    model = pumice.load(path, **GPU)
    for sizes in [(9, 20_000), (3, 2), (5_000, 9_000), (2, 50_001)]:
        given = inputs(*sizes)
        assert_matches(model(*given), add(*given))


def with_odd_values(count):
    x = torch.randint(-count, count, (count,)).float()
    x[: count // 8], x[-3:] = torch.nan, torch.tensor([torch.inf, -torch.inf, -0.0])
    return x


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (torch.isin, lambda n: (with_odd_values(n), with_odd_values(n // 3))),
        (torch.isin, lambda n: (with_odd_values(n), with_odd_values(n)[:-3])),
        (torch.isin, lambda n: (torch.randint(n, (n // 4, 4)), torch.randint(1, n // 2, (n,)))),
        (lambda x: x.histc(len(x) // 8, -64, 64), lambda n: (with_odd_values(n),)),
        (
            lambda x, counts: x.repeat_interleave(counts, output_size=len(x)),
            lambda n: (torch.randn(n), torch.randint(n, (n,)).bincount(minlength=n)),
        ),
        (F.pdist, lambda n: (torch.randn(int(n**0.5), 2),)),
        (
            lambda x: F.fold(x, (1, 3 * len(x)), (1, len(x)), 1, (0, 2), (1, len(x) // 3 + 1)),
            lambda n: (torch.randn(n, 7),),
        ),
    ],
    ids=["isin", "isin without inf", "isin of integers", "histc", "repeats", "pdist", "fold"],
)
def test_no_op_compares_everything_with_everything(function, inputs):
    check(function, *inputs(1024))
    small, large = (
        sum(kernel["flops"] for kernel in kernels_of(save(function, inputs(n)), **LARGE))
        for n in (1 << 16, 1 << 20)
    )
    assert large < 20 * small


def filling(axis, reads_back):
    def fill(x):
        out = torch.zeros_like(x)
        for step in range(1, x.shape[axis]):
            update = x.select(axis, step)
            out.select(axis, step).copy_(
                update + out.select(axis, step - 1).tanh() if reads_back else update
            )
        return out

    return fill


@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize("reads_back", [False, True])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_loop_writes_its_slices_in_place(axis, reads_back, decompose):
    x = torch.randn(40, 256).movedim(0, axis).contiguous()
    path = check(filling(axis, reads_back), x, decompose=decompose)
    assert sum(kernel["bytes"] for kernel in kernels_of(path, **GPU)) < 10 * x.nbytes


def test_the_steps_of_a_loop_share_their_shaders(tmp_path):
    command("plan", save(filling(0, True), (torch.randn(40, 256),)), "--shaders", tmp_path, **LARGE)
    shaders = [file.read_text() for file in tmp_path.glob("*.comp")]
    assert len(shaders) > 40 and len(set(shaders)) < 8


def test_an_older_value_outlives_a_write_to_its_slice():
    def write(x):
        y = x * 2
        y[0] = 1
        before, row = y.clone(), y[1] + 0
        y[1] = y[2]
        y[3, ::2] += y[1, 1::2]
        y.view(-1)[70:90] = -3
        return before, row, y

    for dtype in (torch.float32, torch.float16, torch.int64):
        check(write, (torch.randn(70, 62) * 9).to(dtype))


def test_a_slice_of_a_state_is_written_in_place():
    class Ring(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.randn(64, 512))

        def forward(self, x):
            self.rows[5] += x
            return self.rows[4:7].sum(0)

    path = check(Ring(), torch.randn(512), units=[])
    for options in (GPU, CPU):
        model, eager = pumice.load(path, **options), torch.export.load(path).module()
        for x in torch.randn(3, 512):
            torch.testing.assert_close(model(x), eager(x))
    assert sum(kernel["bytes"] for kernel in kernels_of(path, **GPU)) < 64 * 512 * 4 / 2


def test_hundreds_of_live_values_are_packed_tightly():
    def skips(x):
        kept = [x := x.roll(1).softmax(0) for _ in range(300)]
        for skip in reversed(kept):
            x = (x + skip).softmax(0)
        return x

    summary = pumice.plan(save(skips, (torch.randn(256),)), **LARGE).to_dict()["summary"]
    assert 300 * 1024 <= summary["activation_bytes"] == summary["live_activation_bytes"]
