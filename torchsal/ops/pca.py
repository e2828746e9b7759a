"""Project each image's node features on their own principal components."""

import torch
from torch import Tensor

from torchsal.ops.constants import constant
from torchsal.ops.precision import full_precision


@full_precision
def pca_subspace(features: Tensor, components: int = 20, present: Tensor | None = None) -> Tensor:
    """Project on the top principal subspace by subspace iteration, which is batched and never synchronises.

    The axes are some orthonormal basis of that subspace: distances are those of PCA, single columns are not.

    Args:
        features: (B, N, C).
        components: The number of dimensions to keep.
        present: (B, N) bool. Other nodes have no effect, and get zeros.

    Returns:
        (B, N, min(components, N, C)).

    Example:
        >>> pca_subspace(torch.rand(2, 196, 905)).shape
        torch.Size([2, 196, 20])
    """
    centred = _centre(features, present)
    nodes = centred.shape[1]
    components = min(components, *centred.shape[1:])
    gram = (centred @ centred.mT).double()
    trace = gram.diagonal(dim1=1, dim2=2).sum(1)[:, None, None].clamp(min=1e-30)
    # The shift keeps every Cholesky factor defined when the features have fewer dimensions than are asked for.
    identity = torch.eye(nodes, dtype=gram.dtype, device=gram.device)
    gram = torch.add(gram / trace, identity, alpha=1e-6)
    basis = _iterate(gram, constant(gram, _start, nodes, components), steps=2)

    # A flat spectrum needs about a hundred steps, and high powers of G would drown its last wanted axis in its first.
    # G (G + cI)⁻¹ has the same axes, and with c near that last eigenvalue its powers keep them all in range.
    last = basis[..., -1:]
    factor = torch.linalg.cholesky_ex(identity.addcdiv(gram, last.mT @ gram @ last, value=1 / 3)).L
    inverse_root = torch.linalg.solve_triangular(factor, identity, upper=False)
    power = torch.baddbmm(identity, inverse_root.mT, inverse_root, alpha=-1)
    for steps in 1, 6:
        square = power @ power
        power = square @ square
        basis = _iterate(power, basis, steps)
    spanned = gram @ basis
    return (_divide_by_root(spanned, basis.mT @ spanned) * trace.sqrt()).to(features.dtype)


@full_precision
def pca_lowrank(features: Tensor, components: int = 20, present: Tensor | None = None) -> Tensor:
    """Do the job of `pca_subspace` with `torch.pca_lowrank`, whose columns are ordered components.

    It synchronises on CUDA and does not compile. Each image starts from one seed, in a fork of the random state.
    """
    centred = _centre(features, present)
    components = min(components, *centred.shape[1:])
    generator = torch.cuda.default_generators[centred.device.index] if centred.is_cuda else torch.default_generator
    projected = []
    with torch.random.fork_rng(devices=[centred.device] if centred.is_cuda else []):
        for image in centred:
            generator.manual_seed(0)
            # A few spare components make the wanted ones converge, as its documentation advises.
            axes = torch.pca_lowrank(image, q=min(components + 8, *image.shape), center=False, niter=4)[2]
            projected.append(image @ axes[:, :components])
    return torch.stack(projected)


def _start(nodes: int, components: int, device: torch.device) -> Tensor:
    """Sines of squares stand in for a random start, and leave the random state alone."""
    return torch.arange(nodes * components, dtype=torch.float64, device=device).square().sin().view(nodes, -1)


def _centre(features: Tensor, present: Tensor | None) -> Tensor:
    weights = torch.ones_like(features[..., :1]) if present is None else present[..., None].to(features.dtype)
    return (features - (features * weights).sum(1, keepdim=True) / weights.sum(1, keepdim=True)) * weights


def _iterate(matrices: Tensor, basis: Tensor, steps: int) -> Tensor:
    for _ in range(steps):
        basis = matrices @ basis
        basis = _divide_by_root(basis, basis.mT @ basis)
    return basis


def _divide_by_root(columns: Tensor, square: Tensor) -> Tensor:
    factor = torch.linalg.cholesky_ex(square).L
    return torch.linalg.solve_triangular(factor.mT, columns, upper=True, left=False)
