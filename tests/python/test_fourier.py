"""Fourier transforms at every kind of length, and complex tensors at a model's edges."""

import copy
import pickle

import numpy as np
import pytest
import torch
from support import CPU, FP16, GPU, assert_matches, check, command, kernels_of, new_path, save
from torch import fft, nn

import pumice

DYNAMIC = torch.export.Dim.DYNAMIC


def z(*shape):
    return torch.randn(shape, dtype=torch.complex64)


def transforms(x, c):
    return fft.rfft(x), fft.ifft(c, norm="ortho"), fft.irfft(c, x.shape[-1])


# One table; two stages; three; a large radix; and a prime that is too large for one.
@pytest.mark.parametrize("length", [1, 400, 1024, 4 * 257, 30_000, 1009])
def test_any_length(length):
    inputs = torch.randn(3, length), z(3, length)
    path = check(transforms, *inputs, units=(GPU, CPU))
    assert_matches(pumice.load(path, **FP16)(*inputs), transforms(*inputs))


@pytest.mark.parametrize("lengths", [(2**12, 2**18), (4099, 262_147)])
def test_work_grows_as_n_log_n(lengths):
    def work_for_each(n):
        kernels = kernels_of(save(fft.fft, (z(1, n),)), **GPU)
        return sum(kernel["flops"] for kernel in kernels) / n

    assert work_for_each(lengths[1]) < 4 * work_for_each(lengths[0])


@pytest.mark.parametrize("most", [100, None])
def test_a_dynamic_length(most):
    def filtered(x):
        return fft.irfft(fft.rfft(x) * 1j + 1, x.shape[-1])

    length = torch.export.Dim.DYNAMIC(max=most) if most else DYNAMIC
    path = save(filtered, (torch.randn(2, 50),), dynamic_shapes=({1: length},))
    for options in (GPU, CPU):
        model = pumice.load(path, **options)
        for x in (torch.randn(2, 50), torch.randn(2, 7), torch.randn(2, most or 3001)):
            assert_matches(model(x), filtered(x))


@pytest.mark.parametrize(
    "settings",
    [
        {"n_fft": 400, "hop_length": 160},
        {"n_fft": 1024, "hop_length": 256, "win_length": 800, "normalized": True},
        {"n_fft": 16, "hop_length": 4, "onesided": False},
    ],
)
def test_spectrograms_at_a_dynamic_length(settings):
    def denoised(x):
        window = torch.hann_window(settings.get("win_length", settings["n_fft"]))
        spectrum = torch.stft(x, **settings, window=window, return_complex=True)
        return spectrum.abs() ** 2, torch.istft(
            spectrum * spectrum.abs().sigmoid(), **settings, window=window
        )

    path = save(denoised, (torch.randn(2, 4000),), dynamic_shapes=({1: torch.export.Dim.AUTO},))
    for options in (GPU, CPU):
        model = pumice.load(path, **options)
        for x in (torch.randn(2, 4000), torch.randn(2, 5003)):
            assert_matches(model(x), denoised(x))


def test_windows_that_leave_a_gap_are_refused():
    path = save(lambda c, window: torch.istft(c, 8, 8, window=window), (z(5, 6), torch.ones(8)))
    with pytest.raises(pumice.Error, match="leave a gap"):
        pumice.load(path, **GPU)(z(5, 6), torch.hann_window(8))


class Resonators(nn.Module):
    def __init__(self):
        super().__init__()
        self.poles = nn.Parameter(z(5) / 2)
        self.register_buffer("state", z(5))

    def forward(self, x, out):
        self.state.mul_(self.poles).add_(x)
        out[1:3] = self.state[:2].conj()
        torch.view_as_real(out)[0].zero_()
        return self.state * 2, torch.view_as_real(self.state * 2), self.state.abs()


@pytest.mark.parametrize("options", [GPU, CPU])
@torch.no_grad()
def test_complex_inputs_outputs_weights_and_state(options):
    eager = Resonators()
    model = pumice.load(save(eager, (z(5), z(4))), **options)
    assert [tensor.dtype for tensor in model.outputs] == ["complex64", "float32", "float32"]

    def compare(call, x):
        ours, theirs = (out := z(4)), out.clone()
        assert_matches(
            [torch.as_tensor(np.asarray(y)) for y in call(x, ours)],
            eager(torch.as_tensor(x).cfloat(), theirs),
        )
        assert_matches(ours, theirs)

    compare(model, z(5))
    compare(model, z(10)[::2].conj())
    compare(model.on_device, z(5))
    with pytest.warns(UserWarning, match="converted to complex64"):
        compare(model, z(5).numpy().astype(np.complex128))
    eager.poles.copy_(z(5) / 2)
    model.set_weights({"poles": eager.poles})
    compare(pickle.loads(pickle.dumps(model)), z(5))
    model.set_state({"state": eager.state})
    compare(copy.deepcopy(model), z(5))
    with pytest.raises(pumice.Error, match="must be complex64"):
        model(torch.randn(5), z(4))


def test_the_command_reads_and_writes_complex_files():
    x, file = z(3, 8), new_path(".npy")
    path = save(fft.fft, (x,))
    np.save(file, x.numpy().astype(">c8"))
    assert "j" in command("run", path, "-i", file, **GPU).stdout
    command("run", path, "-i", file, "-o", file.parent / "out", **GPU)
    assert_matches(np.load(file.parent / "out" / "output_0.npy"), fft.fft(x))
    command("check", path, **GPU)


def test_an_op_that_is_only_real_says_so():
    with pytest.raises(pumice.Error, match=r"aten\.prod.*real tensors only"):
        pumice.load(save(torch.prod, (z(3),)), **CPU)


class Matched(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("kernel", torch.randn(16, dtype=torch.cfloat).conj())
        self.register_buffer("past", torch.zeros(4096, 16, dtype=torch.cfloat))

    def forward(self, x, rows):
        self.past[rows] = x.mul_(2) * self.kernel
        self.past.index_add_(0, rows - 1, x)
        return self.past[rows - 1]


@torch.no_grad()
def test_complex_buffers_keep_their_conjugation_and_are_written_in_place():
    eager, x, rows = Matched(), torch.randn(2, 16, dtype=torch.cfloat), torch.tensor([1, 7])
    model = pumice.compile(eager, (x.clone(), rows), **GPU)
    assert max(kernel["bytes"] for kernel in model.plan().to_dict()["kernels"]) < 4096
    accelerated = pumice.accelerate(copy.deepcopy(eager).eval(), **GPU)
    for step in range(3):
        ours, theirs = x.clone().conj(), x.clone().conj()
        expected = eager(theirs, rows + step)
        assert_matches(model(x.conj_physical(), rows + step), expected)
        assert_matches((accelerated(ours, rows + step), ours), (expected, theirs))
