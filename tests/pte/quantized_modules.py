"""Small models that call ExecuTorch's quantised kernels, or that Vulkan's partitioner fuses."""

import torch
import torch.nn.functional as F
from torch import nn

INT8 = (-128, 127, torch.int8)


def codes(*shape, least=-128, most=127, dtype=torch.int8):
    return nn.Buffer(torch.randint(least, most + 1, shape, dtype=dtype))


def scales(*shape, dtype=torch.float32):
    return nn.Buffer((torch.rand(shape) / 20 + 0.01).to(dtype))


class Conversions(nn.Module):
    """Takes [2, 3, 8]."""

    def __init__(self):
        super().__init__()
        self.scales = scales(3, dtype=torch.float64)
        self.zeros = codes(3, least=-5, most=5, dtype=torch.int64)

    def forward(self, x):
        ops = torch.ops.quantized_decomposed
        unsigned, by_channel = (0, 255, torch.uint8), (self.scales, self.zeros, 1, *INT8)
        a, b = (ops.quantize_per_tensor(y, 0.021, 120, *unsigned) for y in (x, x.sin()))
        chosen = ops.choose_qparams.tensor(x, -128, 127, 1e-7, torch.int8)
        by_token = ops.choose_qparams_per_token_asymmetric(x, torch.int8)
        whole = ops.quantize_per_tensor.tensor(x, *chosen, *INT8)
        tokens = ops.quantize_per_token(x, *by_token, *INT8)
        return (
            a,
            ops.add(a, 0.021, 120, 0, 255, b, 0.013, 100, 0, 255, 0.0317, 128, 0, 255),
            ops.dequantize_per_tensor(a, 0.021, 120, *unsigned, out_dtype=torch.float16),
            ops.dequantize_per_tensor.tensor(whole, *chosen, *INT8),
            ops.dequantize_per_channel(ops.quantize_per_channel(x, *by_channel), *by_channel),
            ops.dequantize_per_token(tokens, *by_token, *INT8, torch.float32),
        )


class Weights(nn.Module):
    """Takes [3, 8], and indices below 6."""

    def __init__(self):
        super().__init__()
        self.signed, self.unsigned = codes(6, 8), codes(6, 8, least=0, most=255, dtype=torch.uint8)
        self.rows, self.groups, self.halves = (
            scales(6),
            scales(6, 2),
            scales(6, 4, dtype=torch.half),
        )
        self.zeros = nn.Buffer(torch.randint(-2, 2, (6, 2)).float())

    def forward(self, x, ids):
        ops, packed = torch.ops.quantized_decomposed, self.unsigned
        return (
            ops.embedding_byte(self.signed, self.rows, None, -128, 127, ids),
            ops.embedding_byte(self.unsigned, self.groups, self.zeros, 0, 255, ids),
            ops.embedding_byte.dtype(self.signed, self.halves, None, -128, 127, ids, dtype=x.dtype),
            ops.embedding_4bit(packed, self.groups, self.zeros, -8, 7, ids),
            ops.embedding_4bit.dtype(packed, self.halves, None, -8, 7, ids, dtype=torch.half),
            ops.embedding_2bit(packed, self.rows, None, -2, 1, ids),
            ops.embedding_2bit.dtype(packed, self.groups, self.zeros, -2, 1, ids, dtype=x.dtype),
            ops.mixed_linear(x, self.signed, self.rows, None),
            ops.mixed_linear(x, self.signed, self.groups, None, torch.float32),
            ops.mixed_mm(x[:, :6], self.signed, self.rows, None),
        )


class QuantizedCache(nn.Module):
    """Attention over a cache of int8, as ExecuTorch's LLM export writes it."""

    def __init__(self):
        super().__init__()
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(1, 8, 2, 16, dtype=torch.int8))
            self.register_buffer(f"{name}_scales", torch.ones(1, 8, 2, 1))
            self.register_buffer(f"{name}_zeros", torch.zeros(1, 8, 2, 1, dtype=torch.int8))

    def forward(self, q, k, v, position):
        ops, start = torch.ops.quantized_decomposed, position[0].item()
        torch._check(start >= 0)
        torch._check(start + q.shape[1] <= 8)

        def quantized(x):
            scale, zero = ops.choose_qparams_per_token_asymmetric(x, torch.int8)
            return ops.quantize_per_token(x, scale, zero, *INT8), zero.to(torch.int8), scale.float()

        keys = (self.keys, self.keys_zeros, self.keys_scales)
        values = (self.values, self.values_zeros, self.values_scales)
        for part, cache in zip(quantized(k) + quantized(v), keys + values, strict=True):
            torch.ops.llama.update_cache(part, cache, start)
        q, *grid = quantized(q)
        return torch.ops.llama.custom_quantized_sdpa(
            q,
            keys[0],
            values[0],
            start,
            None,
            0.0,
            True,
            None,
            *grid,
            *keys[1:],
            *values[1:],
            False,
        )


class Lookups(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear = nn.Embedding(10, 64), nn.Linear(64, 8)

    def forward(self, ids):
        return self.linear(self.table(ids))


class Gated(nn.Module):
    def forward(self, gate, up):
        return F.silu(gate) * up


class Fusible(nn.Module):
    """Takes [1, 8, 5, 4]. Layers are side by side, and some have channels that need padding."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            [
                nn.Sequential(nn.Conv2d(8, 6, (3, 2), (2, 1), (1, 0)), nn.ReLU()),
                nn.Conv2d(8, 8, (2, 3), padding=(0, 2), dilation=(1, 2), groups=2, bias=False),
                nn.Conv2d(8, 8, (3, 2), groups=8),
                nn.Conv2d(8, 5, 1),
                nn.ConvTranspose2d(8, 4, (3, 2), (2, 1), (1, 0), (1, 0)),
            ]
        )
        self.narrow = nn.Conv2d(3, 4, 3)
        self.linear, self.vector = nn.Linear(8, 6), nn.Linear(8, 4, bias=False)

    def forward(self, x, y, rgb, rows, row):
        layers = (layer(x) for layer in self.layers)
        return *layers, x + y, self.narrow(rgb), self.linear(rows).relu(), self.vector(row)


class WrittenOut(nn.Module):
    """Patterns that Vulkan's partitioner fuses, but that no quantiser of ExecuTorch's writes."""

    def __init__(self):
        super().__init__()
        self.weight, self.scales = codes(4, 8), scales(4)
        self.zeros, self.bias = nn.Buffer(torch.zeros(4).long()), nn.Parameter(torch.randn(4))

    def forward(self, x, rows):
        ops = torch.ops.quantized_decomposed

        def on_grid(x, scale, zero):
            x = ops.quantize_per_tensor(x, scale, zero, *INT8)
            return ops.dequantize_per_tensor(x, scale, zero, *INT8)

        weight = ops.dequantize_per_channel(self.weight, self.scales, self.zeros, 0, *INT8)
        return (
            on_grid(on_grid(x, 0.021, 3).relu(), 0.0113, -128),
            on_grid(F.pixel_shuffle(on_grid(x, 0.017, -4), 2), 0.0231, 3),
            F.linear(on_grid(rows, 0.019, -2), weight, self.bias),
        )
