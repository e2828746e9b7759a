"""Project each image's node features on their own principal components."""

import torch
from torch import Tensor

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
    gram = gram / trace + 1e-6 * identity
    square = _unit_trace(gram @ gram)
    fourth = _unit_trace(square @ square)

    # Sines of squares stand in for a random start, and leave the random state alone.
    basis = torch.arange(nodes * components, dtype=gram.dtype, device=gram.device).square().sin().view(nodes, -1)
    # A flat spectrum needs dozens of steps. Higher powers take them at once, when the basis is orthogonal enough.
    for power, steps in (gram, 2), (square + 1e-9 * identity, 1), (fourth + 1e-12 * identity, 7):
        for _ in range(steps):
            basis = power @ basis
            basis = _divide_by_root(basis, basis.mT @ basis)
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


def _centre(features: Tensor, present: Tensor | None) -> Tensor:
    weights = torch.ones_like(features[..., :1]) if present is None else present[..., None].to(features.dtype)
    return (features - (features * weights).sum(1, keepdim=True) / weights.sum(1, keepdim=True)) * weights


def _unit_trace(matrices: Tensor) -> Tensor:
    return matrices / matrices.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]


def _divide_by_root(columns: Tensor, square: Tensor) -> Tensor:
    factor = torch.linalg.cholesky_ex(square).L
    return torch.linalg.solve_triangular(factor.mT, columns, upper=True, left=False)
