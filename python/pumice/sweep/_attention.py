"""Blocks of attention."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pumice.sweep._draw import Call, Draw, Recipe
from pumice.sweep._layers import Chain, Each, Fork, Layer, Op, Residual, row_norm, smooth, store


class Attention(Layer):
    def __init__(self, draw: Draw, *, is_causal: bool) -> None:
        super().__init__()
        self.is_causal, self.is_written_out = is_causal, draw.chance(0.35)
        # Sharper scores move the running maximum further.
        self.sharpness = draw.one_of(1, 1, 2)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        scale, sharing = self.sharpness * q.shape[-1] ** -0.5, q.shape[1] // k.shape[1]
        if not self.is_written_out:
            return F.scaled_dot_product_attention(
                q, k, v, mask, is_causal=self.is_causal, scale=scale, enable_gqa=sharing > 1
            )
        if sharing > 1:
            k, v = (x[:, :, None].expand(-1, -1, sharing, -1, -1).flatten(1, 2) for x in (k, v))
        scores = q @ k.transpose(-1, -2) * scale
        if self.is_causal:
            mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
        if mask is not None and mask.dtype == torch.bool:
            scores = scores.masked_fill(~mask, -torch.inf)
        elif mask is not None:
            scores = scores + mask
        return scores.softmax(-1) @ v

    def extra_repr(self) -> str:
        words = ["written out"] * self.is_written_out + ["causal"] * self.is_causal
        return ", ".join([*words, f"sharpness {self.sharpness}"])


class Cached(Layer):
    """Writes keys and values to its state, and attends to all up to each position."""

    def __init__(self, draw: Draw, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.attention = Attention(draw, is_causal=False)
        self.register_buffer("keys", torch.empty(shape))
        self.register_buffer("values", torch.empty(shape))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, positions: Tensor) -> Tensor:
        self.keys.index_copy_(2, positions, k)
        self.values.index_copy_(2, positions, v)
        visible = torch.arange(self.keys.shape[2], device=q.device) <= positions[:, None]
        return self.attention(q, self.keys, self.values, visible)

    def extra_repr(self) -> str:
        return f"caches of {list(self.keys.shape)}"


class Slotted(Cached):
    """Each text of a call has its own positions, and picks its row of the state."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, places: Tensor) -> Tensor:
        slots, positions = places[:, 0, 0], places[:, :, 1]
        self.keys[slots[:, None], :, positions] = k.transpose(1, 2)
        self.values[slots[:, None], :, positions] = v.transpose(1, 2)
        visible = torch.arange(self.keys.shape[2], device=q.device) <= positions[:, None, :, None]
        return self.attention(q, self.keys[slots], self.values[slots], visible)


class Rotary(Layer):
    """Projects a token to its heads, and turns the queries and keys by its angles."""

    def __init__(self, draw: Draw, width: int, counts: tuple[int, ...], size: int) -> None:
        super().__init__()
        has_bias = draw.chance(0.5)
        self.layers = nn.ModuleList(nn.Linear(width, n * size, has_bias) for n in counts)
        self.size, self.pairs_neighbours = size, draw.chance(0.3)

    def forward(self, x: Tensor, angles: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
        cos, sin = angles.cos(), angles.sin()

        def turned(y: Tensor) -> Tensor:
            if self.pairs_neighbours:
                partners = torch.stack([-y[..., 1::2], y[..., ::2]], -1).flatten(-2)
            else:
                partners = torch.cat([-y[..., self.size // 2 :], y[..., : self.size // 2]], -1)
            return y * cos + partners * sin

        q, k, v = (own(x).unflatten(-1, (-1, self.size)).transpose(1, 2) for own in self.layers)
        return turned(q), turned(k), v, positions

    def extra_repr(self) -> str:
        return f"heads of {self.size} in {'pairs' if self.pairs_neighbours else 'halves'}"


def _heads(draw: Draw) -> tuple[int, int, int]:
    """How many heads of queries and of keys there are, and their size."""
    shared = draw.one_of(1, 2, 3, 4, 5, 8, 12)
    size = draw.one_of(64, 64, 128, 32, 80, 96, draw.size(8, 256), draw.size(8, 256))
    return shared * draw.one_of(1, 1, 1, 2, 3, 4), shared, size


def _merge_heads() -> nn.Module:
    return Op("merge heads", lambda x: x.transpose(1, 2).flatten(2))


def _mask(kind: str, batch: int, heads: int, rows: int, keys: int) -> Call:
    """Every query keeps a key, since forms of attention disagree about one that has none."""
    key = torch.arange(keys)
    if kind == "padding":
        return (key <= torch.randint(keys, (batch, 1, 1, 1)),)
    if kind == "scattered":
        return ((torch.rand(rows, keys) < 0.6) | (key == torch.randint(keys, (rows, 1))),)
    if kind == "window":
        return ((key - torch.arange(rows)[:, None] * keys // rows).abs() <= keys // 8,)
    return (torch.randn(1, heads, rows, keys),) if kind == "bias" else ()


def attention(draw: Draw) -> Recipe:
    batch, (heads, shared, size) = draw.one_of(1, 1, 2, 3), _heads(draw)
    width = draw.size(8, 256) if draw.chance(0.15) else size
    kind = draw.one_of("none", "none", "causal", "causal", "padding", "scattered", "window", "bias")
    crossed_keys = draw.size(2, 4096) if draw.chance(0.15 if kind == "causal" else 0.4) else None
    after = [_merge_heads()] if draw.chance(0.5) else smooth(draw, width)
    module = Chain(Attention(draw, is_causal=kind == "causal"), *after, *store(draw))

    def call(rows: int) -> Call:
        keys = crossed_keys or rows
        shapes = (heads, rows, size), (shared, keys, size), (shared, keys, width)
        return (*(torch.randn(batch, *s) for s in shapes), *_mask(kind, batch, heads, rows, keys))

    return Recipe(module, [call(rows) for rows in draw.sizes(draw.rows(2048), 2048)])


def long_attention(draw: Draw) -> Recipe:
    """Thousands of keys, for as many queries or for a few."""
    heads, size = draw.one_of(1, 2, 3, 8), draw.one_of(64, 128, 128, 40, 96, 256, draw.size(8, 256))
    kind = draw.one_of("none", "causal", "padding", "window", "window")
    keys = None if kind == "causal" or draw.chance(0.5) else draw.size(1024, 20_000)
    module = Chain(Attention(draw, is_causal=kind == "causal"), _merge_heads(), *store(draw))

    def call(rows: int) -> Call:
        tensors = (torch.randn(1, heads, n, size) for n in (rows, keys or rows, keys or rows))
        return (*tensors, *_mask(kind, 1, heads, rows, keys or rows))

    example = draw.size(1, 40) if keys else draw.size(1024, 5000)
    return Recipe(module, [call(rows) for rows in draw.sizes(example, 3000)])


def self_attention(draw: Draw) -> Recipe:
    """A transformer's whole layer of attention, whose first and last products may be alike."""
    heads, shared, size = _heads(draw)
    width = max(heads * size, 32) if draw.chance(0.7) else draw.size(64, 1024)
    split = Op(f"heads of {size}", lambda x: x.unflatten(-1, (-1, size)).transpose(1, 2))
    layers = [
        *([row_norm(draw, width)] if draw.chance(0.5) else []),
        Fork(*(Chain(nn.Linear(width, n * size), split) for n in (heads, shared, shared))),
        Attention(draw, is_causal=draw.chance(0.5)),
        _merge_heads(),
        nn.Linear(heads * size, width),
    ]
    # Without the residual too, beside which the attention's own part is small.
    module, batch = draw.one_of(Chain, Chain, Residual)(*layers), draw.one_of(1, 1, 2, 4)
    sizes = draw.sizes(draw.rows(2048), 2048)
    return Recipe(module, [(torch.randn(batch, rows, width),) for rows in sizes])


def cached_attention(draw: Draw) -> Recipe:
    batch, (heads, shared, size) = draw.one_of(1, 1, 2), _heads(draw)
    counts = draw.sizes(draw.one_of(1, 1, draw.size(2, 256)), 256)
    counts = (counts * 4)[:4]
    length = max(draw.size(128, 4096), sum(counts))
    module = Chain(Cached(draw, (batch, shared, length, size)), _merge_heads())
    # The cache starts full, so calls may skip ahead. The last one fills its end.
    starts = [0, counts[0], draw.between(0, length - counts[2]), length - counts[3]]
    calls = [
        (
            *(torch.randn(batch, n, count, size) for n in (heads, shared, shared)),
            torch.arange(start, start + count),
        )
        for start, count in zip(starts, counts, strict=True)
    ]
    return Recipe(module, calls)


def decoder_layer(draw: Draw) -> Recipe:
    """The cache is written by the product before it."""
    (heads, shared, size), width = _heads(draw), draw.width(128, 2048)
    size += size % 2
    counts = (draw.sizes(draw.one_of(1, 1, draw.size(2, 512)), 512) * 3)[:3]
    length = max(draw.size(128, 2048), *counts)
    module = Chain(
        Each(draw.one_of(row_norm(draw, width), nn.Identity()), nn.Identity(), nn.Identity()),
        Rotary(draw, width, (heads, shared, shared), size),
        Cached(draw, (1, shared, length, size)),
        _merge_heads(),
    )

    def call(count: int) -> Call:
        positions = draw.between(0, length - count) + torch.arange(count)
        return torch.randn(1, count, width), torch.randn(count, size), positions

    return Recipe(module, [call(count) for count in counts])


def slotted_attention(draw: Draw) -> Recipe:
    slots, (heads, shared, size) = draw.one_of(2, 4, 8, 8, 16), _heads(draw)
    count = draw.one_of(1, 1, 1, draw.size(2, 128))
    length = max(draw.size(64, 2048), count)
    module = Chain(Slotted(draw, (slots, shared, length, size)), _merge_heads())

    def call(texts: int) -> Call:
        positions = torch.randint(length - count + 1, (texts, 1)) + torch.arange(count)
        rows = torch.randperm(slots)[:texts, None].expand(texts, count)
        tensors = (torch.randn(texts, n, count, size) for n in (heads, shared, shared))
        return (*tensors, torch.stack([rows, positions], 2))

    counts = draw.sizes(draw.between(1, slots), slots)
    return Recipe(module, [call(texts) for texts in (counts * 3)[:3]])
