"""Small models with an output for each form of node that XNNPACK's partitioner makes."""

import torch
import torch.nn.functional as F
from torch import nn


class Arithmetic(nn.Module):
    """Takes two tensors of shape [2, 3, 4], and a scalar."""

    def __init__(self):
        super().__init__()
        self.row, self.matrix = nn.Parameter(torch.randn(4)), nn.Parameter(torch.randn(4, 5))
        self.bias, self.linear = nn.Parameter(torch.randn(5)), nn.Linear(4, 3)

    def forward(self, x, y, scalar):
        size = x.abs() + 0.5
        unary = (
            torch.ceil,
            torch.floor,
            torch.neg,
            torch.sigmoid,
            torch.tanh,
            torch.exp,
            torch.sin,
        )
        activations = (torch.cos, F.hardswish, F.gelu, F.relu, F.silu, F.hardtanh)
        return (
            *(function(x) for function in unary + activations),
            *(function(size) for function in (torch.log, torch.sqrt, torch.rsqrt)),
            F.gelu(y * 2, approximate="tanh"),
            F.elu(y, 0.7),
            F.leaky_relu(y, 0.2),
            y.clamp(max=0.3),
            y**2,
            y.softmax(-1),
            (x - self.row).relu(),
            F.relu6(x * y * 9),
            y / size,
            torch.minimum(x, y),
            torch.maximum(x, y[:1]),
            x * scalar,
            scalar + 1,
            x @ y.transpose(1, 2),
            x[0] @ self.matrix,
            torch.addmm(self.bias, y[1], self.matrix),
            self.linear(x).relu(),
            F.linear(x, y[0]),
        )


class Moves(nn.Module):
    def forward(self, x, y):
        x, y = x + y, x * y
        return (
            x.permute(2, 0, 1).contiguous(),
            x.view(-1, 6),
            y.clone(),
            y.unsqueeze(-1),
            x[:, 1:, -3:-1].contiguous(),
            F.pad(y, (1, 2, 0, 1), value=0.5),
            *(torch.cat([x, y] * 3, axis) for axis in (0, -1)),
            *(torch.cat([x, y, y, x][:count], 1) for count in (2, 3, 4)),
        )


class Pictures(nn.Module):
    """Takes [batch, 4, 7, 6]. No two sizes of a window are equal."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            [
                nn.Sequential(nn.Conv2d(4, 3, (3, 2), (2, 1), (1, 0)), nn.ReLU()),
                nn.Conv2d(4, 6, (2, 3), padding=(0, 2), dilation=(1, 2), groups=2, bias=False),
                nn.Sequential(nn.Conv2d(4, 4, 3, 2, 1, groups=4), nn.ReLU6()),
                nn.Conv2d(4, 8, (3, 1), groups=4),
                nn.Conv2d(4, 4, 1),
                nn.ConvTranspose2d(4, 2, (3, 2), (2, 1), (1, 0), (1, 0)),
                nn.MaxPool2d((3, 2), (2, 1), (1, 0)),
                nn.AdaptiveAvgPool2d(1),
            ]
        )
        self.line, self.linear = nn.Conv1d(4, 3, 3, 2, 1), nn.Linear(6, 5)

    def forward(self, x):
        return (*(layer(x) for layer in self.layers), self.line(x.flatten(2)), self.linear(x))


class FloatPictures(nn.Module):
    """What is delegated only in floats and at fixed sizes."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            [
                nn.ConvTranspose2d(4, 6, (2, 3), (1, 2), groups=2, dilation=(2, 1)),
                nn.MaxPool2d(3, 2, ceil_mode=True),
                nn.MaxPool2d(2, 1, 1, 2),
                nn.AvgPool2d((3, 2), (2, 1), (1, 0), count_include_pad=False),
                nn.Upsample((9, 4), mode="bilinear"),
                nn.Upsample((3, 8), mode="bilinear", align_corners=True),
                nn.PReLU(4),
                nn.BatchNorm2d(4),
            ]
        )
        self.first, self.shift = nn.Conv2d(4, 4, 1), nn.Parameter(torch.randn(1, 4, 1, 6))
        for tensor in [*self.layers[-2:].state_dict().values()][:-1]:
            tensor.uniform_(0.5, 1.5)

    def forward(self, x):
        x = self.first(x)
        return (
            *(layer(x) for layer in self.layers),
            torch.cat([x, x + self.shift], 1)[:, 2:7, 1:].contiguous(),
            F.pad(x, (0, 1, 2, 0)),
        )


class Linears(nn.Module):
    """Layers side by side, so that no difference of a step passes from one to the next."""

    def __init__(self, width, outputs=6):
        super().__init__()
        self.plain, self.biased = nn.Linear(width, 8, bias=False), nn.Linear(width, outputs)

    def forward(self, x):
        return self.plain(x), self.biased(x).relu()


class Attention(nn.Module):
    def forward(self, q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask)


class Roundings(nn.Module):
    """Sums of very many codes, of which none may be rounded otherwise. Takes two of [128, 4]."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Buffer(torch.randint(-127, 128, (64, 4), dtype=torch.int8))
        self.scales = nn.Buffer(torch.rand(64) / 300 + 0.002)
        self.zeros, self.bias = nn.Buffer(torch.zeros(64).long()), nn.Parameter(torch.randn(64))

    def forward(self, x, y):
        ops, int8 = torch.ops.quantized_decomposed, (-128, 127, torch.int8)

        def codes(x, *grid):
            return ops.quantize_per_tensor(x, *grid, *int8)

        def on_grid(x, *grid):
            return ops.dequantize_per_tensor(codes(x, *grid), *grid, *int8)

        def pair():
            return on_grid(x[:, None], 0.0213, 3), on_grid(y[None], 0.0171, -5)

        weight = ops.dequantize_per_channel(self.weight, self.scales, self.zeros, 0, *int8)
        rows = on_grid(x[:, None] * y[None], 0.0247, 1)
        pictures = on_grid(x.view(1, 128, 2, 2), 0.0213, 3)
        return tuple(
            result.sum((0, 1), dtype=torch.int32)
            for result in (
                codes(torch.add(*pair()), 0.0318, 7),
                codes(torch.sub(*pair()).relu(), 0.0142, -128),
                codes(torch.mul(*pair()), 0.0271, 1),
                codes(F.linear(rows, weight, self.bias), 0.0231, -3),
                codes(pictures.mean((-1, -2), True), 0.0213, 3).view(1, 1, 128),
            )
        )
