"""Small linear algebra: elimination on the GPU, and decompositions on the CPU."""

import pytest
import torch
from support import BASE_TIER, CPU, GPU, MIXED, assert_matches, check, kernels_of, save
from torch import linalg

import pumice

DYNAMIC = torch.export.Dim.DYNAMIC


def regular(*batch, n):
    """Well conditioned, and in need of pivots."""
    return (torch.randn(*batch, n, n) / (2 * n**0.5) + 1.5 * torch.eye(n))[
        ..., torch.randperm(n), :
    ]


def eliminated(a, b):
    factor = linalg.cholesky(a @ a.mT)
    return (
        linalg.inv(a), linalg.solve(a, b), *linalg.slogdet(a), linalg.det(a / 1.5), factor,
        linalg.solve_triangular(factor.mT, b, upper=True), torch.cholesky_solve(b, factor),
        linalg.lu_solve(*linalg.lu_factor(a), b, adjoint=True),
    )  # fmt: skip


# Many to a workgroup; one in shared memory; one in scratch memory.
@pytest.mark.parametrize(("batch", "n"), [((70, 3), 3), ((2,), 33), ((), 67)])
def test_elimination_runs_on_the_gpu(batch, n):
    units = (GPU, BASE_TIER, CPU) if n == 3 else (GPU, CPU)
    path = check(eliminated, regular(*batch, n=n), torch.randn(n, 5), units=units)
    variants = {kernel["variant"].split()[0] for kernel in kernels_of(path, **GPU)}
    assert variants >= {"lu", "cholesky", "substitute", "unpivot"}


def test_dynamic_batches_and_sides():
    sides = {0: DYNAMIC, 1: DYNAMIC, 2: DYNAMIC}
    model = pumice.load(save(linalg.inv, (regular(3, n=4),), dynamic_shapes=(sides,)), **GPU)
    for a in (regular(5, n=2), regular(2, n=19)):
        assert_matches(model(a), linalg.inv(a))


@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize(
    ("function", "message"),
    [(linalg.inv, "singular"), (linalg.cholesky, "not positive-definite")],
)
def test_a_singular_matrix_is_refused(function, message, decompose):
    good = torch.eye(3).repeat(2, 1, 1) + 1
    bad = torch.stack([good[0], torch.ones(3, 3)])
    path = save(function, (good,), decompose=decompose)
    for options in (GPU, CPU):
        model = pumice.load(path, **options)
        with pytest.raises(pumice.Error, match=message):
            model(bad)
        assert_matches(model(good), function(good))


def test_a_singular_matrix_has_pytorchs_info_and_determinant():
    def facts(a):
        return linalg.inv_ex(a).info, linalg.cholesky_ex(a).info, linalg.det(a), *linalg.slogdet(a)

    check(facts, torch.stack([torch.eye(3), torch.ones(3, 3), torch.zeros(3, 3)]), units=(GPU, CPU))


def test_a_large_matrix_goes_to_the_cpu():
    a = regular(n=600)
    with pytest.raises(pumice.Error, match="too large for one workgroup"):
        pumice.compile(lambda a: linalg.slogdet(a), a, **GPU)
    found = pumice.compile(lambda a: linalg.slogdet(a), a, **MIXED)(a)
    assert_matches((found.sign, found.logabsdet), tuple(linalg.slogdet(a)))


@pytest.mark.parametrize("shape", [(2, 7, 4), (3, 40)])
def test_decompositions_run_on_the_cpu_and_say_so(shape):
    def decomposed(a):
        u, values, v = linalg.svd(a, full_matrices=False)
        energies, modes = linalg.eigh(a @ a.mT)
        return (
            *linalg.qr(a), values, u * values[..., None, :] @ v, linalg.pinv(a),
            linalg.matrix_rank(a), linalg.matrix_norm(a, "nuc"),
            modes * energies[..., None, :] @ modes.mT,
        )  # fmt: skip

    path = check(decomposed, torch.randn(shape), units=(MIXED,))
    with pytest.raises(pumice.Error, match="QR, SVD and eigenvectors have no GPU kernel"):
        pumice.load(path, **GPU)
    with pytest.raises(pumice.Error, match="must be finite"):
        pumice.load(path, **CPU)(torch.full(shape, torch.nan))
