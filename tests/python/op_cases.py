"""The op suite: one row for each op or behaviour. test_ops.py and benchmarks/op.py run them."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
INF, NAN = float("inf"), float("nan")
FLOATS = [torch.float32, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int8, torch.uint8]
DTYPES = [*FLOATS, *INTEGERS, torch.bool]
# For a larger batch, PyTorch 2.11 exports an LSTM's final states in another shape than eager's.
LSTM_BATCH = 2 if torch.__version__ >= "2.13" else 1


@dataclass
class Case:
    function: nn.Module
    inputs: tuple
    resized: tuple | None

    @property
    def dynamic_shapes(self):
        if self.resized is None:
            return None
        sizes = [
            {
                axis: torch.export.Dim.DYNAMIC
                for axis in range(a.dim())
                if a.size(axis) != b.size(axis)
            }
            for a, b in zip(self.inputs, self.resized, strict=True)
        ]
        return (tuple(sizes),)


class Flattened(nn.Module):
    """Gives a plain list, since the named tuples of `max` and the like cannot be saved."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return tree_leaves(self.function(*inputs))


CASES = {}


def row(name, function, *inputs, resized=None):
    """`resized` are other inputs for the same export. The sizes that differ are dynamic."""
    assert name not in CASES
    CASES[name] = Case(Flattened(function), inputs, resized)
    torch.manual_seed(len(name))


def f(*shape):
    return torch.randn(shape)


def unit(*shape):
    return torch.rand(shape) * 0.9 + 0.05


def below(end, *shape):
    return torch.randint(end, shape)


def of(dtype, *shape):
    """Small values with ties and zeros, which are exact in every dtype."""
    low = 0 if dtype in (torch.uint8, torch.bool) else -4
    return torch.randint(low, 2 if dtype == torch.bool else 5, shape).to(dtype)


def each(*functions):
    return lambda *inputs: [function(*inputs) for function in functions]


def named(names, source=torch):
    return each(*(getattr(source, name) for name in names.split()))


class Layers(nn.ModuleList):
    """Applies each layer to the same inputs."""

    def __init__(self, *layers):
        super().__init__(layers)
        for name, tensor in self.state_dict().items():
            if tensor.dim() == 1 and tensor.is_floating_point():
                tensor.uniform_(0.5 if name.endswith(("var", "weight")) else -0.5, 1)

    def forward(self, *inputs):
        return [layer(*inputs) for layer in self]


torch.manual_seed(0)
EDGES = torch.tensor([0.0, -0.0, 1, -1, 0.5, -2.5, 3.5, INF, -INF, NAN])

# Element by element
row("trigonometry", named("sin cos tan atan sinc deg2rad rad2deg"), f(3, 7))
row("inverse_trigonometry", named("asin acos atanh erfinv"), unit(3, 7) * 2 - 1)
row("hyperbolic", named("sinh cosh tanh asinh acosh"), f(3, 7) * 4)
row("logarithms", named("log log2 log10 log1p sqrt rsqrt reciprocal logit"), unit(3, 7))
row("exponentials", named("exp exp2 expm1 erf erfc sigmoid"), f(3, 7) * 2)
row("near_zero", named("sinh asinh atanh asin tan expm1 log1p erfinv"), f(9) * 1e-5)
row(
    "whole_logarithms",
    lambda x: (x.log2().floor().long(), x.log2().ceil().long()),
    2.0 ** torch.arange(30),
)
row("gamma", named("lgamma digamma"), f(3, 7) * 4)
row("special", named("erfcx ndtr log_ndtr entr", torch.special), f(3, 7))
row("edges_of_functions", named("asin acos atan sinh cosh asinh acosh atanh log2 erfc exp2"), EDGES)
row("rounding", named("floor ceil round trunc frac sign abs neg"), EDGES)
row("round_decimals", lambda x: (x.round(decimals=2), x.round(decimals=-1)), f(9) * 30)
row("classification", named("isnan isinf isfinite isposinf isneginf signbit"), EDGES)
row("nan_to_num", lambda x: x.nan_to_num(2.0, 3.0, -4.0), EDGES)
row("binary_edges", named("maximum minimum fmax fmin eq ne le isclose"), EDGES[:, None], EDGES)
row(
    "binary_functions",
    named("atan2 hypot logaddexp logaddexp2 copysign xlogy heaviside"),
    f(3, 1, 5),
    unit(4, 1),
)
row("ternary", named("lerp addcmul addcdiv"), f(3, 4), f(4), unit(3, 1))
row("powers", lambda x, y: (x**y, 2**y, x**-1.5, y**3, y**0), unit(3, 4), f(4))
row("alpha", lambda x, y: (x.add(y, alpha=2), x.sub(y, alpha=0.5), 3 - x), f(3, 4), f(4))
row("clamp", lambda x, y: (x.clamp(-0.5, 0.5), x.clamp(min=y), x.clamp(1, 0)), f(3, 4), f(4))
row(
    "where",
    lambda x, m: (torch.where(m, x, 2), torch.where(m, 1, 0), x.masked_fill(m, -INF)),
    f(3, 4),
    of(torch.bool, 4),
)
row("activations", named("relu relu6 elu selu celu gelu silu mish softplus", F), f(3, 7) * 9)
row(
    "hard_activations",
    named("hardswish hardsigmoid hardtanh hardshrink softshrink leaky_relu", F),
    f(3, 7) * 3,
)
row("other_activations", named("logsigmoid softsign tanhshrink glu rrelu", F), f(3, 8) * 3)
row(
    "in_place_activations",
    lambda x: F.hardswish(F.elu(x * 2, inplace=True), inplace=True).tanh_(),
    f(3, 7),
)
row("prelu", Layers(nn.PReLU(), nn.PReLU(3), nn.Threshold(0.1, 2)), f(2, 3, 5))
row("softmax", lambda x: (x.softmax(0), x.log_softmax(-1), F.softmin(x, 1)), f(3, 4, 5))

DIVISIONS = each(
    torch.div,
    torch.floor_divide,
    torch.remainder,
    torch.fmod,
    lambda a, b: a.div(b, rounding_mode="trunc"),
)
BITWISE = named("bitwise_and bitwise_or bitwise_xor")
for dtype in DTYPES:
    name, a, b = str(dtype).removeprefix("torch."), of(dtype, 3, 5), of(dtype, 5)
    row(f"arithmetic_{name}", named("add mul maximum eq lt logical_xor"), a, b)
    row(f"reductions_{name}", lambda x: (x.sum(1), x.amax(0), x.any(1), x.max(1), x.cumsum(1)), a)
    row(
        f"movement_{name}",
        lambda x, i: (torch.cat([x.t().flip(0), x.t()], 1), x[i], F.pad(x, (1, 2)).triu()),
        a,
        below(3, 4),
    )
    row(f"scatter_{name}", lambda x, i, y: x.index_add(0, i, y), a, below(3, 4), of(dtype, 4, 5))
    row(f"sort_{name}", lambda x: x.sort(dim=1, stable=True, descending=True), a)
    row(
        f"casts_from_{name}",
        lambda x: [x.to(other, copy=True) for other in DTYPES],
        of(torch.uint8, 7).to(dtype),
    )
    if dtype != torch.bool:
        row(f"division_{name}", DIVISIONS, a, b.masked_fill(b == 0, 3))
    if dtype in INTEGERS:
        row(f"bits_{name}", lambda a, b: (BITWISE(a, b), ~a, a << 2, a >> 1, a.sign()), a, b)
    if dtype in FLOATS:
        x = f(2, 4, 6, 6).to(dtype)
        layers = (
            nn.Conv2d(4, 6, 3),
            nn.Linear(6, 5),
            nn.GroupNorm(2, 4),
            nn.LayerNorm(6),
            nn.RMSNorm(6),
            nn.AvgPool2d(2),
        )
        row(
            f"layers_{name}",
            Layers(*layers, nn.Upsample(scale_factor=2, mode="bilinear")).to(dtype),
            x,
        )
row(
    "promotion",
    lambda u, i, h, b: (u + i, i * h, h + h.bfloat16(), b + 1, u * 0.5, i / i.abs().add(1), b + b),
    *(of(dtype, 6) for dtype in (torch.uint8, torch.int8, torch.float16, torch.bool)),
)
row(
    "promotion_of_rank_0",
    lambda h, i, s, n: (h * s, i + n, i * s, torch.cat([h, i])),
    of(torch.float16, 6),
    of(torch.int32, 6),
    torch.tensor(1.5),
    torch.tensor(3),
)
row(
    "wide_integers", lambda x: (x * 3 + 1, x // 1000, x.amax(), x.sum(), x > 2**35), below(2**40, 9)
)

# Every rank
for rank in range(9):
    shape = (2, 3, 1, 2, 3, 2, 1, 2)[:rank]
    row(
        f"rank_{rank}",
        lambda x: (
            x.permute(list(reversed(range(x.dim())))).clone() * x.sum(),
            x.unsqueeze(-1).squeeze().reshape(-1).view(x.shape).softmax(-1),
            x.argmax(0),
            x.cumsum(-1).flip(0),
        ),
        f(*shape),
    )
row(
    "high_rank_permute",
    lambda x: x.permute(7, 0, 5, 2, 6, 1, 4, 3).contiguous(),
    f(2, 3, 2, 1, 3, 2, 4, 2),
)
row("high_rank_expand", lambda x: x.expand(2, 3, -1, 2, 3, -1, 4, 2) + 1, f(1, 2, 1, 3, 2, 1, 1))
row(
    "high_rank_view",
    lambda x: x.view(2, 2, 3, 1, 2, -1, 2, 3).transpose(1, -2).flatten(2, 6),
    f(12, 24),
)
row(
    "high_rank_squeeze",
    lambda x: (x.squeeze(), x.squeeze(-2), x.squeeze((0, 1, 3))),
    f(1, 2, 3, 1, 2, 2, 1, 3),
)
row(
    "high_rank_unsqueeze",
    lambda x: (x.unsqueeze(0), x.unsqueeze(-1), x.unsqueeze(-4)),
    f(2, 2, 3, 1, 2, 2, 3),
)
row("high_rank_clone", lambda x: x[:, 1:, ..., ::2].clone().mul_(2), f(2, 3, 2, 1, 3, 2, 2, 4))
row(
    "empty_maps",
    lambda x, y: (x + y, x.exp().t(), x.softmax(0), x.cumsum(0), x.sort(0)),
    f(0, 3),
    f(3),
)
row(
    "empty_reductions",
    lambda x: (x.sum(0), x.prod(0), x.mean(0), x.any(0), x.all(), x.amax(1), x.logsumexp(0)),
    f(0, 3),
)
row(
    "empty_products",
    lambda x, y: (x.t() @ x + y, torch.cat([x, y[None]]), F.pad(x, (0, 0, 1, 1))),
    f(0, 3),
    f(3),
)
row(
    "empty_indices",
    lambda x, i: (x[i], x.index_add(0, i, x[:0]), x.index_fill(1, i, 2)),
    f(4, 3),
    below(4, 0),
)

# Reductions, each with its own ways of taking dim and keepdim
for name in "sum mean amax amin nansum logsumexp var std any all".split():  # noqa: SIM905
    op = getattr(torch, name)
    forms = [{"dim": -1}, {"dim": (0, 2), "keepdim": True}, {"dim": (-1, 1, 0)}]
    # PyTorch's tracing and its eager mode disagree on what `nansum` does with an empty list.
    forms += {"logsumexp": [], "nansum": [{}]}.get(name, [{}, {"dim": ()}])
    x = of(torch.bool, 2, 3, 2) if name in ("any", "all") else f(3, 4, 5)
    row(name, lambda x, op=op, forms=forms: [op(x, **form) for form in forms], x)
for name in ["prod", "max", "min", "argmax", "argmin", "median", "nanmedian"]:
    op = getattr(torch, name)
    row(name, lambda x, op=op: (op(x), op(x, -2), op(x, 0, True)), f(3, 4, 5))
row("argmax_keepdim_without_dim", lambda x: x.argmax(keepdim=True), f(3, 4))
row(
    "extremes_with_nan",
    lambda x: (x.max(1), x.argmin(1), x.cummax(1), x.nanmean(1), x.median(1)[0]),
    EDGES.view(2, 5),
)
row(
    "reduction_dtypes",
    lambda x: (x.sum(dtype=torch.float32), x.count_nonzero(1), x.prod(0)),
    of(torch.int8, 3, 4),
)
row(
    "variance_corrections",
    lambda x: (
        x.var(1, correction=2),
        x.std(False),
        torch.var_mean(x, 0, False, True),
        x.aminmax(dim=1),
    ),
    f(3, 5) + 100,
)
row(
    "vector_norms",
    lambda x: [torch.linalg.vector_norm(x, p, -1) for p in (0, 1, 2, 3, INF, -INF)],
    f(3, 5),
)
row(
    "matrix_norms",
    lambda x: [
        x.norm(),
        F.normalize(x),
        *(torch.linalg.matrix_norm(x, p) for p in ("fro", 1, -INF)),
    ],
    f(2, 3, 5),
)
row(
    "distances",
    lambda a, b: (
        torch.cdist(a, b),
        torch.cdist(a, b, 1),
        F.pdist(a),
        F.cosine_similarity(a, b),
        F.pairwise_distance(a, b),
    ),
    f(5, 3),
    f(5, 3),
)
row("scans", lambda x: (x.cumsum(0), x.cumprod(-1), x.cummin(1), x.diff(2, prepend=x)), f(3, 6))
row("logcumsumexp", lambda x: x.logcumsumexp(1), f(2, 6) * 100)
row("long_rows", lambda x: (x.cumsum(1), x.argmax(1), x.topk(5), x.var(1)), f(2, 3000))
row("sort", lambda x: (x.sort(), x.sort(0, True), x.argsort(1), x.kthvalue(2, 1)), f(3, 4, 5))
row("topk", lambda x: (x.topk(2), x.topk(3, 0, largest=False), x.topk(1, 1), x.topk(0)), f(3, 4, 5))
if torch.__version__ >= "2.13":  # PyTorch 2.11 cannot export it.
    row(
        "quantile",
        lambda x: (x.quantile(0.3, 1), x.quantile(0.6, interpolation="nearest")),
        f(3, 7),
    )
row("histogram", lambda x: (x.histc(5), x.histc(4, -1, 1)), f(3, 9))
row("mode", lambda x: x.mode(1)[0], of(torch.int64, 3, 9))
row(
    "searching",
    lambda s, x: (torch.searchsorted(s, x), torch.bucketize(x, s, right=True), torch.isin(x, s)),
    torch.tensor([-2, 0, 0, 3]),
    of(torch.int64, 3, 5),
)

# Views and rearrangement
row("slices", lambda x: (x[1:, ::2], x[-1, :, -9:2], x.narrow(-1, -3, 2), x[:, 5:]), f(3, 4, 5))
row(
    "splits",
    lambda x: (x.split(2, -1), x.split([1, 2]), x.chunk(3, 1), x.unbind(), x.tensor_split(3, 2)),
    f(3, 4, 5),
)
row(
    "axes",
    lambda x: (x.mT, x.movedim((0, 1), (-1, 0)), x.unflatten(1, (2, -1)), x[0].T),
    f(3, 4, 5),
)
row(
    "windows",
    lambda x: (
        x.unfold(1, 2, 3),
        x.as_strided((3, 3), (2, 1), 4),
        x.diagonal(1),
        x.diagonal(-1, 1, 0),
    ),
    f(4, 6),
)
row("resize", lambda x: x.clone().resize_(2, 5), f(4, 3))
row(
    "joins",
    lambda a, b: [join([a, b]) for join in (torch.cat, torch.stack, torch.hstack, torch.dstack)],
    f(2, 3),
    f(2, 3),
)
row(
    "grids",
    lambda a, b: (
        torch.meshgrid(a, b, indexing="xy"),
        torch.cartesian_prod(a, b),
        torch.block_diag(a, b),
    ),
    f(2),
    f(3),
)
row("repeat", lambda x: (x.repeat(2, 1, 3), x.tile(2), x.repeat_interleave(2, 0)), f(2, 3))
row(
    "flip_and_roll",
    lambda x: (x.flip(0, -1), x.roll((1, -7), (0, 2)), x.roll(5), x.rot90(3, (2, 1))),
    f(3, 4, 5),
)
row(
    "triangles",
    lambda x: (x.tril(), x.triu(2), x.tril(-1), x.diag_embed(1), x[0].diag(-1), x.trace()),
    f(4, 5),
)
row("fftshift", named("fftshift ifftshift", torch.fft), f(3, 4))
row(
    "shuffles",
    lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2), F.channel_shuffle(x, 4)),
    f(2, 8, 4, 6),
)
row(
    "view_scatters",
    lambda x, y: (
        x.slice_scatter(y, 0, 1, 4, 2),
        x.select_scatter(y[0], 1, -1),
        x.diagonal_scatter(y[0, 1:], 1),
    ),
    f(4, 4),
    f(2, 4),
)
row("write_through_diagonal", lambda x: (y := x * 2, y.diagonal(-1).add_(5))[0], f(4, 3))
row(
    "unfold_and_fold",
    lambda x: (y := F.unfold(x, (2, 3), 2, 1, (1, 2)), F.fold(y, (6, 7), (2, 3), 2, 1, (1, 2))),
    f(2, 3, 6, 7),
)
for mode in ["constant", "reflect", "replicate", "circular"]:
    row(
        f"pad_{mode}",
        lambda x, mode=mode: (
            F.pad(x[0, 0], (2, 3), mode),
            F.pad(x[0], (1, -1, 0, 2), mode),
            F.pad(x, (1, 2, 3, 0, 2, 1), mode),
        ),
        f(2, 2, 3, 4, 5),
    )
row(
    "ranges",
    lambda x: (
        x + torch.arange(5),
        torch.arange(2, -1, -0.75),
        torch.linspace(-1, 2, 5) * x,
        torch.logspace(0, 2, 4),
        torch.eye(3, 5) + x,
        torch.hann_window(5) * x,
    ),
    f(5),
)
row(
    "fills",
    lambda x: (
        x.new_ones(2),
        torch.full_like(x, 3, dtype=torch.int32),
        torch.zeros(2, 0),
        x.clone().fill_(x[0]),
    ),
    f(5),
)

# Indexing
row(
    "index",
    lambda x, i, j: (x[i], x[:, i, j], x[i, :, j], x[..., -1 - j]),
    f(3, 4, 5),
    below(3, 2, 1),
    below(4, 3),
)
row(
    "gather",
    lambda x, i: (
        x.gather(1, i),
        x.index_select(-1, i[0]),
        x.take(i),
        x.take_along_dim(i[:1], 1),
        F.one_hot(i, 5),
    ),
    f(3, 5),
    below(5, 2, 4),
)
row(
    "index_put",
    lambda x, i, y: (
        x.index_put((i,), y),
        x.index_put((i * 0,), y, accumulate=True),
        x.index_copy(0, i, y),
        x.index_fill(1, i, 7),
    ),
    f(4, 5),
    torch.tensor([3, 0]),
    f(2, 5),
)
row(
    "index_put_with_a_mask",
    lambda x, m, y: (
        x.index_put((x > 0,), y[0]),
        x.index_put((m,), y),
        aten.index_put(x, [None, y > 0], y[1], True),
    ),
    f(4, 5),
    of(torch.bool, 4),
    f(5),
)
row("masked_scatter", lambda x, y: x.masked_scatter(x > 0, y), f(4, 5), f(20))
row(
    "scatter",
    lambda x, i, y: (x.scatter(1, i, y), x.scatter(-1, i, 2.5), x.scatter_add(1, i // 2, y)),
    f(3, 5),
    f(2, 5).argsort()[:, :3],
    f(3, 4),
)
for reduction in ["sum", "prod", "mean", "amax", "amin"]:
    row(
        f"scatter_reduce_{reduction}",
        lambda x, i, y, how=reduction: [
            x.scatter_reduce(0, i, y, how, include_self=own) for own in (True, False)
        ],
        f(4, 3),
        below(4, 5, 3),
        f(5, 3),
    )
row(
    "embedding_bag",
    Layers(*(nn.EmbeddingBag(9, 4, mode=mode, padding_idx=2) for mode in ("sum", "mean", "max"))),
    below(9, 8),
    torch.tensor([0, 3, 3, 7]),
)

# Products
row(
    "matmul",
    lambda a, b, v: (a @ b, a @ v, v @ b, v @ v, a[0, 0] @ b),
    f(2, 1, 3, 4),
    f(5, 4, 6),
    f(4),
)
row(
    "scaled_products",
    lambda c, a, b: (c.addmm(a[0], b[0], beta=2, alpha=3), c.baddbmm(a, b, beta=0), c.addbmm(a, b)),
    f(3, 5),
    f(2, 3, 4),
    f(2, 4, 5),
)
row("integer_matmul", torch.matmul, of(torch.int64, 3, 4), of(torch.int64, 4, 5))
row(
    "einsum",
    lambda a, b: (
        torch.einsum("bhqd,bhkd->bhqk", a, b),
        torch.einsum("...ij,...kj", a, b),
        torch.einsum("abcd,abed,xbcy->yea", a, b, a),
    ),
    f(2, 3, 4, 5),
    f(2, 3, 6, 5),
)
row(
    "einsum_of_one",
    lambda x: [torch.einsum(e, x) for e in ("iij->ji", "iij", "b...->...b", "ijk->")],
    f(3, 3, 4),
)
row(
    "small_products",
    lambda a, b: (torch.tensordot(a, b, ([1], [1])), a.kron(b), a.cross(b, 1), a[0].outer(b[1])),
    f(2, 3),
    f(2, 3),
)
for rows in (3, 9):
    row(
        f"grouped_product_of_{rows}_rows",
        torch._grouped_mm,
        f(rows, 8).bfloat16(),
        f(4, 8, 16).bfloat16(),
        torch.tensor([1, 1, 2, rows], dtype=torch.int32),
    )
row("bilinear", nn.Bilinear(3, 4, 5), f(2, 3), f(2, 4))
attend = F.scaled_dot_product_attention
row(
    "attention",
    lambda q, k, v: (attend(q, k, v), attend(q, k, v, is_causal=True, scale=0.3)),
    f(2, 2, 5, 8),
    f(2, 2, 7, 8),
    f(2, 2, 7, 4),
)
row(
    "attention_masks",
    lambda q, m: (attend(q, q, q, m), attend(q, q, q, m > 0.5)),
    f(1, 2, 5, 8),
    f(5, 5),
)
row(
    "grouped_query_attention",
    lambda q, k: attend(q, k, k, enable_gqa=True),
    f(1, 4, 3, 8),
    f(1, 2, 5, 8),
)

# Convolution, pooling and resampling, in 1, 2 and 3 dimensions
for n in (1, 2, 3):
    conv, transposed = getattr(nn, f"Conv{n}d"), getattr(nn, f"ConvTranspose{n}d")
    x = f(2, 4, *(7, 6, 8)[:n])
    row(f"conv{n}d", Layers(conv(4, 5, 3, 2, 1), conv(4, 3, 2, padding="same", bias=False)), x)
    row(f"conv{n}d_grouped", conv(4, 6, 3, groups=2, padding=1, padding_mode="reflect"), x)
    row(f"conv{n}d_depthwise", Layers(conv(4, 4, 3, 2, 1, groups=4), conv(4, 8, 2, groups=4)), x)
    row(f"conv{n}d_dilated", conv(4, 5, 3, padding=1, dilation=2), x[0])
    row(f"conv{n}d_transposed", Layers(transposed(4, 3, 3, 2, 1, 1), transposed(4, 3, 2, 2)), x)
    row(
        f"conv{n}d_transposed_grouped",
        Layers(
            transposed(4, 6, 2, 3, 4, 2, groups=2, dilation=2),
            transposed(4, 4, 3, 1, 1, groups=4, dilation=2),
        ),
        x,
    )
    pools = (
        getattr(nn, f"{kind}Pool{n}d") for kind in ("Max", "Avg", "AdaptiveMax", "AdaptiveAvg")
    )
    largest, average, adaptive_largest, adaptive_average = pools
    row(
        f"max_pool{n}d",
        Layers(largest(2, dilation=2), largest(3, 2, 1, ceil_mode=True, return_indices=True)),
        x,
    )
    row(
        f"avg_pool{n}d",
        Layers(average(3, 2, 1, True), average(3, 2, 1, count_include_pad=False)),
        x,
    )
    row(f"adaptive_pool{n}d", Layers(adaptive_average(4), adaptive_largest(5, True)), x)
    for mode in [
        "nearest",
        "nearest-exact",
        ["linear", "bilinear", "trilinear"][n - 1],
        *["bicubic"] * (n == 2),
        "area",
    ]:
        forms = [
            {"scale_factor": 2},
            {"scale_factor": 0.7},
            {"size": 9, "align_corners": mode.endswith(("linear", "cubic")) or None},
        ]
        row(
            f"interpolate{n}d_{mode}",
            Layers(*(nn.Upsample(mode=mode, **form) for form in forms)),
            x,
        )
row(
    "max_unpool",
    lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
    f(2, 3, 4, 6),
)
for mode in ["bilinear", "bicubic"]:
    row(
        f"antialias_{mode}",
        lambda x, mode=mode: [
            F.interpolate(x, size, mode=mode, antialias=True, align_corners=corners)
            for size, corners in [((4, 15), False), ((5, 3), True)]
        ],
        f(1, 2, 13, 11),
    )
for mode in ["bilinear", "nearest", "bicubic"]:
    for outside, corners in [("zeros", False), ("border", True), ("reflection", mode == "nearest")]:
        row(
            f"grid_sample_{mode}_{outside}",
            lambda x, grid, form=(mode, outside, corners): F.grid_sample(x, grid, *form),
            f(2, 3, 5, 6),
            f(2, 4, 3, 2),
        )
row(
    "grid_sample_3d",
    lambda x, theta: F.grid_sample(
        x, F.affine_grid(theta, (2, 2, 3, 2, 4), False), align_corners=False
    ),
    f(2, 2, 3, 4, 5),
    f(2, 3, 4),
)

# Normalisation, recurrence and losses
row(
    "batch_norm",
    Layers(nn.BatchNorm2d(4), nn.BatchNorm2d(4, affine=False, track_running_stats=False)),
    f(2, 4, 3, 5),
)
row(
    "instance_norm",
    Layers(nn.InstanceNorm2d(4, affine=True), nn.InstanceNorm2d(4, track_running_stats=True)),
    f(2, 4, 3, 5),
)
row(
    "group_norm",
    Layers(nn.GroupNorm(2, 6), nn.GroupNorm(6, 6, affine=False), nn.LocalResponseNorm(3)),
    f(2, 6, 3, 5),
)
row(
    "layer_norm",
    Layers(nn.LayerNorm((3, 5)), nn.RMSNorm(5), nn.RMSNorm((3, 5), 0.1, False)),
    f(2, 3, 5),
)
row(
    "weight_norm",
    Layers(
        *(
            nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 4, 2), dim=dim)
            for dim in (0, 2, None)
        )
    ),
    f(2, 3, 5),
)
row("lstm", nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True), f(LSTM_BATCH, 3, 3))
row("lstm_with_projection", nn.LSTM(3, 4, bias=False, proj_size=2), f(3, 3))
row("gru", nn.GRU(3, 4, bidirectional=True), f(3, 2, 3), f(2, 2, 4))
row("rnn", Layers(nn.RNN(3, 4, 2), nn.RNN(3, 4, nonlinearity="relu")), f(3, 2, 3))
row("cells", Layers(nn.LSTMCell(3, 4), nn.GRUCell(3, 4), nn.RNNCell(3, 4)), f(2, 3))
row("regression_losses", named("mse_loss l1_loss huber_loss smooth_l1_loss", F), f(3, 4), f(3, 4))
row(
    "binary_losses",
    named("binary_cross_entropy binary_cross_entropy_with_logits", F),
    unit(3, 4),
    unit(3, 4),
)
row(
    "cross_entropy",
    lambda x, y, w: (
        F.cross_entropy(x, y, w, ignore_index=1, label_smoothing=0.1),
        F.nll_loss(x, y, reduction="none"),
    ),
    f(3, 4, 2),
    below(4, 3, 2),
    unit(4),
)

# Gradients
ALL = [True] * 3
row(
    "convolution_backward",
    lambda g, x, w: (
        aten.convolution_backward(g, x, w, [6], [2, 2], [1, 0], [1, 1], False, [0, 0], 2, ALL),
        aten.convolution_backward(x, g, w, [4], [2, 2], [1, 0], [1, 1], True, [1, 0], 2, ALL),
    ),
    f(2, 6, 3, 3),
    f(2, 4, 6, 7),
    f(6, 2, 3, 3),
)
row(
    "pool_backward",
    lambda g, x: (
        aten.avg_pool2d_backward(g, x, [3, 3], [2, 2], [1, 1], False, False, None),
        aten._adaptive_avg_pool2d_backward(g, x),
        aten.max_pool2d_with_indices_backward(
            g, x, 3, 2, 1, 1, False, F.max_pool2d(x, 3, 2, 1, return_indices=True)[1]
        ),
    ),
    f(2, 2, 3, 4),
    f(2, 2, 5, 7),
)
row(
    "norm_backward",
    lambda g, x, w: (
        aten.native_layer_norm_backward(
            g, x, [4], *aten.native_layer_norm(x, [4], w, w, 1e-5)[1:], w, w, ALL
        ),
        aten.native_group_norm_backward(
            g, x, *aten.native_group_norm(x, w, w, 2, 4, 4, 2, 1e-5)[1:], w, 2, 4, 4, 2, ALL
        ),
    ),
    f(2, 4, 4),
    f(2, 4, 4),
    f(4),
)
row(
    "embedding_backward",
    lambda g, i: aten.embedding_dense_backward(g, i, 5, 1, True),
    f(2, 4, 3),
    below(5, 2, 4),
)

# Dynamic sizes
IMAGES = {"resized": (f(3, 4, 9, 12),)}
row(
    "dynamic_padding",
    lambda x: [F.pad(x, (2, 1, 0, 3), mode) for mode in ("reflect", "replicate", "circular")],
    f(2, 4, 6, 8),
    **IMAGES,
)
row(
    "dynamic_interpolation",
    lambda x: [
        F.interpolate(x, scale_factor=2),
        F.interpolate(x, (5, 7)),
        F.interpolate(x, scale_factor=1.5, mode="bilinear"),
        F.interpolate(x, (4, 5), mode="bicubic", antialias=True),
    ],
    f(2, 4, 6, 8),
    **IMAGES,
)
row(
    "dynamic_layers",
    Layers(
        nn.ConvTranspose2d(4, 2, 3, 2, 1),
        nn.GroupNorm(2, 4),
        nn.PixelShuffle(2),
        nn.AdaptiveAvgPool2d(4),
    ),
    f(2, 4, 6, 8),
    **IMAGES,
)
row(
    "dynamic_rearrangement",
    lambda x: (x.flip(1).roll(2, 1), x.repeat(2, 2).tril(), x.diff(), x.diagonal()),
    f(4, 6),
    resized=(f(5, 9),),
)
row(
    "dynamic_reductions",
    lambda x: (x.var(1), x.argmax(1), x.topk(2), x.sort(0), torch.einsum("ij,kj->ik", x, x)),
    f(4, 6),
    resized=(f(7, 3),),
)
row(
    "dynamic_ranges",
    lambda x: (x * torch.arange(0.0, x.size(0), 1.0), x + torch.eye(x.size(0))),
    f(4),
    resized=(f(7),),
)


# Complex numbers, and the bits of others
def z(*shape):
    return torch.randn(shape, dtype=torch.complex64)


def through_views(x, c):
    x, c = x.clone(), c.clone()
    x.view(torch.int32)[0].bitwise_and_(0x7FFFFFFF)
    x.view(torch.uint8)[1, ::4] = 0
    x.unfold(1, 2, 3)[2].mul_(2)
    x[3].unfold(0, 3, 1)[1:3].fill_(5)
    x[5:].unfold(1, 3, 1)[:, 2].sub_(x[0, :3])
    x.as_strided((2, 2), (8, 3), 33).add_(1)
    torch.view_as_complex(x.view(-1, 2))[-1] *= 1j
    c.imag[0] = 2
    c.conj()[1] += 1j
    return x, c


row(
    "complex_arithmetic",
    lambda a, b, x: (
        a * b - x,
        a / b,
        2j - a / x,
        x / b * (1 + 1j),
        a**2 + a**b,
        a == b,
        torch.where(x > 0, a, 1),
    ),
    z(3, 5),
    z(5),
    f(3, 1),
)
row(
    "complex_functions",
    lambda a: [
        getattr(torch, name)(a)
        for name in [
            "abs",
            "angle",
            "exp",
            "expm1",
            "log",
            "sqrt",
            "rsqrt",
            "sin",
            "cos",
            "sinh",
            "cosh",
            "tanh",
            *("exp2", "log2", "log10", "log1p", "tan", "asin", "acos", "atan"),
            *("asinh", "acosh", "atanh"),
            "sigmoid",
            "sgn",
            "reciprocal",
            "conj_physical",
            "isnan",
            "var",
            "std",
        ]
    ],
    z(4, 7),
)
row(
    "complex_products",
    lambda a, b, x: (
        a @ b,
        torch.einsum("ij,jk,ij->k", a, b, a * x),
        F.linear(a, b.T, b[0]),
        a.mH @ a,
        a[0].vdot(a[1]),
        F.conv1d(a, b.T[:, :3, None]),
        torch.linalg.norm(a, dim=1),
        torch.linalg.solve(b[:2] + 3 * torch.eye(2), a[:2]),
    ),
    z(3, 5),
    z(5, 2),
    f(3, 5),
)
row(
    "complex_movement",
    lambda a, i, x: (
        torch.cat([a, x]).T[1:],
        a[i].flip(1).sum(0),
        F.pad(a, (1, 2)).cumsum(1),
        *a.chunk(2, 1),
        a.real + a.imag,
        torch.polar(x.abs(), x).roll(1, 1),
        torch.ones_like(a),
        x.cfloat(),
    ),
    z(3, 4),
    below(3, 5),
    f(3, 4),
    resized=(z(6, 4), below(3, 2), f(6, 4)),
)
row(
    "rotary_complex",
    lambda x, angles: torch.view_as_real(
        torch.view_as_complex(x) * torch.polar(torch.ones_like(angles), angles)
    ),
    f(6, 8, 2),
    f(8),
)
row(
    "fft_planes",
    lambda x, gain: (
        torch.fft.irfft2(torch.fft.rfft2(x) * gain),
        torch.fft.hfft(gain),
        torch.fft.fftn(x, (5, 20)),
        torch.fft.fftfreq(7, 0.5),
    ),
    f(1, 3, 12, 16),
    z(12, 9),
)
row(
    "view_dtype",
    lambda x, h: [
        *(
            x.view(kind)
            for kind in (torch.int32, torch.uint8, torch.int64, torch.int16, torch.cfloat)
        ),
        (x.view(torch.int32) & 0x7FFFFFFF).view(torch.float32),
        h.view(torch.int16),
        h.view(torch.int32).view(torch.float16),
    ],
    f(3, 4),
    f(2, 6).half(),
)
row("writes_through_views", through_views, f(7, 8), z(3, 2))
row("copy_strided", lambda x: torch.ops.prims.copy_strided(x, (1, 3)) + 1, f(3, 4))
row(
    "frexp_nextafter",
    lambda x, y: (*torch.frexp(x), torch.nextafter(x, y).view(torch.int32)),
    torch.tensor([0, 1, -3.5, 1e30, INF, 0.3]),
    f(6),
)

# Special functions, far from 0 too
row(
    "bessel",
    lambda x: [
        getattr(torch.special, name)(x)
        for name in [
            "bessel_j0",
            "bessel_j1",
            "bessel_y0",
            "bessel_y1",
            "i0e",
            "i1e",
            "scaled_modified_bessel_k0",
            "scaled_modified_bessel_k1",
            "modified_bessel_k0",
            "spherical_bessel_j0",
        ]
    ],
    torch.logspace(-1, 1.7, 60),
)
row(
    "gammas",
    lambda a, x, p: (
        torch.igamma(a, x),
        torch.igammac(a, x),
        torch.special.zeta(a + 1, x),
        torch.polygamma(2, x),
        torch.special.ndtri(p**12),
    ),
    unit(40) * 30,
    unit(40) * 30,
    unit(40),
)
row(
    "polynomials",
    lambda x, n, k: (
        torch.special.legendre_polynomial_p(x, n),
        torch.special.chebyshev_polynomial_u(x, 7),
        torch.gcd(n * 6, k),
        torch.lcm(n, k),
    ),
    unit(9),
    below(12, 9),
    below(100, 9),
)
row(
    "counted_positions",
    lambda x: (
        torch.nonzero_static(x > 0, size=9),
        torch.tril_indices(4, 6, 1),
        torch.triu_indices(5, 3, -1),
    ),
    f(3, 5),
)
row(
    "histogram_gradient",
    lambda x: (
        *torch.histogram(x, 5, range=(-1, 2)),
        *torch.gradient(x, edge_order=2),
        torch.linalg.matrix_exp(x[:, :4]),
    ),
    f(4, 9),
)
row(
    "more_windows",
    lambda x: (x * torch.kaiser_window(9, True, 5.0), x * torch.bartlett_window(9)),
    f(9),
)
row("select_broadcast", lambda x, m: x.masked_select(m > -1), f(3), f(5, 3))
row(
    "pad_sequence",
    lambda a, b: (
        torch.nn.utils.rnn.pad_sequence([a, b]),
        torch.nn.utils.rnn.pad_sequence([a, b], True, -1, "left"),
    ),
    f(5, 3),
    f(3, 3),
    resized=(f(7, 3), f(4, 3)),
)
