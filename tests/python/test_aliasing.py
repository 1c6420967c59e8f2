"""Results and buffers that share memory, so that a write to one shows in the other."""

import pytest
import torch
from support import CPU, GPU, check, save
from test_mutation import check_calls
from torch import nn
from torch._higher_order_ops import while_loop

import pumice

VIEWS = {
    "einsum diagonal": lambda y: torch.einsum("ii->i", y),
    "einsum transpose": lambda y: torch.einsum("ij->ji", y)[0],
    "einsum implicit": lambda y: torch.einsum("ba", y[:1]),
    "einsum of a batch": lambda y: torch.einsum("...ii->i...", y.view(4, 2, 2)),
    "broadcast_tensors": lambda y: torch.broadcast_tensors(y[0], y[1:3])[1],
    "atleast_2d": lambda y: torch.atleast_2d(y[0], y[2])[1],
    "meshgrid": lambda y: torch.meshgrid(y[0, :1], y[1], indexing="ij")[1],
    "part of a meshgrid": lambda y: torch.meshgrid(y[0], y[1], indexing="ij")[0][:, 0],
    "part of an unfold": lambda y: y.unfold(1, 3, 1)[:, 1],
    "view of bits": lambda y: y.view(torch.int32)[0],
    "view_as_complex": lambda y: torch.view_as_complex(y.view(8, 2)),
    "cartesian_prod": lambda y: torch.cartesian_prod(y[1]),
    "sum_to_size": lambda y: y.sum_to_size(4, 4),
    "conj_physical": torch.conj_physical,
}
COPIES = {
    "einsum over a size of 1": lambda y: torch.einsum("ij->j", y[:1]),
    "einsum of two": lambda y: torch.einsum("ij,->ij", y, y[0, 0]),
    "sum_to_size of a size of 1": lambda y: y[:1].sum_to_size(4),
    "cartesian_prod of two": lambda y: torch.cartesian_prod(y[0], y[1]),
}


def test_writes_show_exactly_where_they_do_in_pytorch():
    def function(x):
        results = {}
        for name, alias in {**VIEWS, **COPIES}.items():
            y = x + 1
            other = alias(y)
            other.add_(10)
            y.mul_(2)
            results[name] = y, other
        return results

    check(function, torch.randn(4, 4), units=(GPU, CPU))


@torch.library.custom_op("pumice_tests::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> torch.Tensor:
    return x.add_(1).sum()


bump.register_fake(lambda x: x.new_empty(()))


@pytest.mark.parametrize(
    ("write", "culprit"),
    [
        (lambda y: torch.add(y[1], 1, out=y[0]), "aten.add.out"),
        (lambda y: y.view(-1).unfold(0, 3, 1).add_(1), "overlap"),
        (bump, "pumice_tests.bump"),
    ],
)
def test_a_write_that_cannot_be_followed_is_refused(write, culprit):
    def function(x):
        y = x + 1
        write(y)
        return y

    with pytest.raises(pumice.Error, match=culprit):
        pumice.load(save(function, (torch.randn(3, 2),)), **CPU)


class Shared(nn.Module):
    def __init__(self, written, read):
        super().__init__()
        memory = torch.randn(4, 6)
        self.register_buffer("written", written(memory))
        self.register_buffer("read", read(memory))
        self.register_buffer("whole", memory)

    def forward(self, x):
        before = self.read * x
        self.written.add_(x)
        return before, self.read * 2, self.written.clone()

    def __deepcopy__(self, memo):
        twin = Shared(lambda m: m, lambda m: m)
        twin.whole.copy_(self.whole)
        for name in ("written", "read"):
            own = self.get_buffer(name)
            setattr(
                twin, name, twin.whole.as_strided(own.shape, own.stride(), own.storage_offset())
            )
        return twin


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (lambda m: m[0], lambda m: m),
        (lambda m: m, lambda m: m[2:]),
        (lambda m: m.t(), lambda m: m),
        (lambda m: m[1:, 1::2], lambda m: m[:3, 2:]),
        (lambda m: m[:, 0], lambda m: m[:, 1]),
        (lambda m: m[2, 3], lambda m: m[2].expand(2, 6)),
    ],
)
def test_buffers_that_share_memory(written, read):
    check_calls(Shared(written, read), [(torch.randn(()),) for _ in range(2)])


def test_a_branch_writes_to_its_operand_only_if_it_is_taken():
    def function(x):
        y = x + 1
        z = torch.cond(x.sum() > 0, lambda y: y.add_(1) * 2, lambda y: y * 3, (y[1:],))
        return y, z

    with torch.no_grad():
        path = save(function, (torch.ones(3),))
    for options in (GPU, CPU):
        model = pumice.load(path, **options)
        assert [y.tolist() for y in model(torch.ones(3))] == [[2, 3, 3], [6, 6]]
        assert [y.tolist() for y in model(-2 * torch.ones(3))] == [[-1, -1, -1], [-3, -3]]


def test_a_loop_that_writes_to_its_operand_is_refused():
    def function(x):
        y = x + 1
        while_loop(lambda i: i < 3, lambda i: (i + 1 + 0 * y.add_(1).sum(),), (torch.zeros(()),))
        return y

    with torch.no_grad(), pytest.raises(pumice.Error, match="must not write to its operands"):
        pumice.load(save(function, (torch.ones(3),)), **CPU)
