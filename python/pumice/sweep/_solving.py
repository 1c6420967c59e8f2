"""Blocks of Fourier transforms and of elimination. PyTorch has neither in 16 bits."""

import torch
from torch import Tensor, fft, linalg

from pumice.sweep._draw import Draw, Recipe
from pumice.sweep._layers import Chain, Op


def _resynthesised(x: Tensor) -> Tensor:
    window = torch.hann_window(20, device=x.device)
    spectrum = torch.stft(x, 20, 5, window=window, return_complex=True)
    return torch.istft(spectrum * spectrum.abs(), 20, 5, window=window)


_TRANSFORMS = {
    "rfft": lambda x: torch.view_as_real(fft.rfft(x)),
    "ifft": lambda x: torch.view_as_real(fft.ifft(torch.complex(x, x.flip(1)), norm="ortho")),
    "irfft": lambda x: fft.irfft(torch.complex(x.sin() * x, x.new_zeros(()))),
    "fft2": lambda x: fft.fft2(x).abs(),
    "stft and back": _resynthesised,
}


def fourier(draw: Draw) -> Recipe:
    name, length = draw.one_of(*_TRANSFORMS), draw.size(32, 60_000)
    most = 1_000_000 // length
    rows = [min(draw.size(1, 512), most)]
    shapes = [(n, length) for n in draw.sizes(rows[0], most)]
    if draw.chance(0.4):
        shapes = [(rows[0], n) for n in draw.sizes(length, length + 100, 32)]
    module = Chain(Op("float", lambda x: x.float()), Op(name, _TRANSFORMS[name]))
    return Recipe(module, [(torch.randn(shape),) for shape in shapes], is_checked=True)


def _regular(x: Tensor) -> Tensor:
    """Well conditioned, and in need of pivots."""
    side = x.shape[-1]
    return (x.float() / (4 * side**0.5) + torch.eye(side, device=x.device)).roll(1, -2)


_ELIMINATIONS = {
    "inv": linalg.inv,
    "solve": lambda a: linalg.solve(a, a.mT[..., :5].cos()),
    "det": lambda a: a * linalg.det(a)[:, None, None],
    "cholesky": lambda a: linalg.cholesky(a @ a.mT),
    "solve_triangular": lambda a: linalg.solve_triangular(a.roll(-1, -2), a, upper=True),
}


def elimination(draw: Draw) -> Recipe:
    name, side = draw.one_of(*_ELIMINATIONS), draw.size(*draw.one_of((2, 8), (6, 64), (64, 200)))
    most = max(2, (20_000 if draw.is_small else 1_000_000) // side**2)
    batches = draw.sizes(draw.between(8 if side < 6 else 1, most), most, 8 if side < 6 else 1)
    module = Chain(Op("regular", _regular), Op(name, _ELIMINATIONS[name]))
    return Recipe(module, [(torch.randn(n, side, side),) for n in batches], is_checked=True)
