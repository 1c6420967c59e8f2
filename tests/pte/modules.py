"""The small models that make_files.py exports. Each stresses one part of the format."""

import torch
import torch.nn.functional as F
from torch import nn


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.depthwise = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.ReLU6())
        self.head = nn.Linear(8, 5)

    def forward(self, x):
        x = F.max_pool2d(self.stem(x), 2)
        return self.head((x + self.depthwise(x)).mean((2, 3)))


class Encoder(nn.Module):
    """Integer inputs that share a length, a mask, and attention that gets decomposed."""

    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(20, 16)
        self.positions = nn.Parameter(torch.randn(1, 12, 16))
        self.qkv = nn.Linear(16, 48)
        self.norm = nn.LayerNorm(16)

    def forward(self, ids, mask):
        batch, length = ids.shape
        x = self.tokens(ids) + self.positions[:, :length]
        q, k, v = self.qkv(x).view(batch, length, 3, 2, 8).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, mask[:, None, None, :] > 0)
        x = self.norm(x + F.gelu(mixed.transpose(1, 2).reshape(batch, length, 16)))
        return x, x.argmax(-1)


class Assorted(nn.Module):
    """Ops whose out-variants lose a dtype, change name or have several results."""

    def forward(self, x, n):
        values, positions = x.topk(2)
        first, second = x.split([1, 5], 1)
        return (
            values * 1.0,  # after which the Vulkan exporter writes every 1 as 1.0
            positions,
            F.softmax(second, 1) + first,
            x.max(1).indices + torch.arange(4),
            n * 2.0,
            n * 2,
            n.sum(0, dtype=torch.float32),
            n.cumsum(0).to(torch.int32),
            torch.where(x > 0, x, torch.full_like(x, 3)).var(0),
            torch.div(n, 2, rounding_mode="floor"),
            x[:, n] - x.mean(),
            (x > 1).any(1),
            torch.cat([x.view(2, 12), torch.ones(2, 1)], 1),
        )


class Nested(nn.Module):
    def forward(self, pair, times, *, shift):
        pair[1].mul_(2)
        return {"sum": pair[0] * times + shift, "parts": [pair[1] - 1, None]}


class Accumulator(nn.Module):
    def __init__(self, start=0.0):
        super().__init__()
        self.register_buffer("total", torch.full((2, 4), start))
        self.register_buffer("calls", torch.full((2, 4), start))
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        self.total.add_(self.linear(x))
        self.calls.add_(1)
        return (self.total / self.calls).view(8) * 2


class Cache(nn.Module):
    """An ordinary kernel writes the buffer, at a position from `item()`. A partition reads it."""

    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(6, 4))

    def forward(self, x, position):
        self.keys[torch.arange(2) + position.item()] = x.tanh()
        return x @ self.keys.T


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        def positive(x):
            return torch.cond(x[0, 0] > 1, torch.sin, torch.cos, (self.linear(x),))

        return torch.cond(x.sum() > 0, positive, lambda x: x * 3, (x,)) + 1


class Leaky(nn.Module):
    """In a Vulkan partition, nothing tells its buffer from its parameter."""

    def __init__(self):
        super().__init__()
        self.decay = nn.Parameter(torch.rand(2, 4))
        self.register_buffer("level", torch.ones(2, 4))

    def forward(self, x):
        self.level.copy_(self.level * self.decay + x)
        return self.level * 2


class Stateful(nn.Module):
    """Two buffers of one type, of which `step` may write to either."""

    def __init__(self, step):
        super().__init__()
        self.step = step
        self.register_buffer("ones", torch.ones(4, 4))
        self.register_buffer("zeros", torch.zeros(4, 4))

    def forward(self, x):
        return self.step(self, x)


class Tally(nn.Module):
    """With `adds`, it writes to its buffer. Otherwise it only reads it."""

    def __init__(self, adds):
        super().__init__()
        self.adds = adds
        self.register_buffer("total", torch.zeros(2, 4))

    def forward(self, x):
        return self.total.add_(x) * 2 if self.adds else self.total * x


class Clamped(nn.Module):
    """Arithmetic and a clamp, which ExecuTorch 1.0 makes one op of."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 3, padding=1)

    def forward(self, x, y):
        return (
            F.relu(self.conv(x) + x),
            F.hardtanh(x - y, -0.5, 0.25),
            (x * y).clamp(max=0.5),
            F.relu6(x / y),
        )


class Lookup(nn.Module):
    """ExecuTorch 0.7 saves an int64 constant under the label of int32."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(8, 4)
        self.register_buffer("wide", torch.tensor([5, 1, 7, 2]))
        self.register_buffer("narrow", torch.tensor([3, 6, 1, 4], dtype=torch.int32))

    def forward(self, x):
        return x + self.table(self.wide) * self.table(self.narrow)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Decoder(nn.Module):
    """One Llama layer as ExecuTorch's LLM export writes it. `fused` uses its `llama` ops."""

    def __init__(self, rotate, width, hidden=16):
        super().__init__()
        self.rotate = rotate
        self.fused = True
        self.tokens = nn.Embedding(20, hidden)
        self.scale = nn.Parameter(torch.rand(hidden) + 0.5)
        self.q, self.k, self.v = (nn.Linear(hidden, size, bias=False) for size in (32, 16, 16))
        angles = torch.rand(16, width) * 6
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())
        self.register_buffer("keys", torch.zeros(1, 16, 2, 8))
        self.register_buffer("values", torch.zeros(1, 16, 2, 8))

    def forward(self, ids, position):
        x = self.tokens(ids)
        x = x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-5) * self.scale
        length, start = ids.shape[1], position[0].item()
        torch._check(start >= 0)
        torch._check(start + length <= 16)
        q, k, v = (linear(x).view(1, length, -1, 8) for linear in (self.q, self.k, self.v))
        q, k = self.rotate(
            q, k, self.cos.narrow(0, start, length), self.sin.narrow(0, start, length)
        )
        if self.fused:
            torch.ops.llama.update_cache(k, self.keys, start)
            torch.ops.llama.update_cache(v, self.values, start)
            return torch.ops.llama.custom_sdpa(q, self.keys, self.values, start, None, 0.0, True)
        self.keys[:, start : start + length] = k
        self.values[:, start : start + length] = v
        mask = torch.arange(16) <= start + torch.arange(length)[:, None]
        heads_first = (t.transpose(1, 2) for t in (q, self.keys, self.values))
        return F.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True).transpose(1, 2)


class LlamaOps(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("keys", "values", "ring"):
            self.register_buffer(name, torch.zeros(1, 6, 2, 8))
        self.register_buffer("mask", torch.randn(3, 6))
        self.register_buffer("slots", torch.tensor([[4, 5, 0]]))

    def forward(self, x):
        llama, keys, values = torch.ops.llama, self.keys, self.values
        causal = llama.sdpa_with_kv_cache(x, x.sin(), x.cos(), keys, values, 2, 3, None, 0.0, True)
        llama.update_cache_with_indices(x, self.ring, 0, self.slots)
        key, gate = x[:, :1].sin(), x[:, :1].sigmoid()
        state = x[:, :1, :1].transpose(2, 3) * x[:, 1:2, 1:]
        return (
            causal,
            llama.custom_sdpa(x, keys, values, 1, None, 0.0, False, 0.5),
            llama.custom_sdpa(x, self.ring, values, 0, self.mask),
            llama.fast_hadamard_transform(x),
            *llama.gated_delta_rule(x, key, x[:, 2:].cos(), gate, gate.mean(3), state),
        )


class VulkanOps(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("angles", torch.randn(4, 8))

    def forward(self, x, labels):
        et_vk = torch.ops.et_vk
        return (
            et_vk.apply_rotary_emb_interleaved(x[0], self.angles),
            et_vk.sdpa(x, x.sin(), x.cos(), None, 0.3),
            et_vk.grid_priors(x, 8, 0.5),
            et_vk.linear_dW(x[0], x[0].sin()),
            *et_vk.fused_ce(x[0, 0], labels, 3.0),
        )
