import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.decomposition import PCA
from torch.autograd import gradcheck

import torchsal
from benchmarks import reference
from tests.helpers import seeded
from torchsal.ops.ranking import propagate


def random_graph(nodes, seed=0):
    weights = torch.rand(2, nodes, nodes, generator=seeded(seed), dtype=torch.float64).triu(1)
    return weights + weights.mT


@pytest.mark.parametrize("self_influence", [True, False])
def test_rank_is_scipys_inverse(device, self_influence):
    weights, seeds = random_graph(30), torch.rand(2, 30, 4, generator=seeded()).double()
    inverse = scipy.linalg.inv(np.diag(weights[1].sum(1)) - 0.99 * weights[1].numpy())
    if not self_influence:
        np.fill_diagonal(inverse, 0)
    with torch.autocast(device.type, torch.bfloat16):
        scores = torchsal.rank(weights.to(device), seeds.to(device), 0.99, self_influence)
    np.testing.assert_allclose(scores[1].cpu(), inverse @ seeds[1].numpy(), rtol=1e-10)


@given(st.integers(2, 30), st.floats(0.01, 0.999), st.integers(0, 99))
def test_average_stays_within_its_seeds(nodes, alpha, seed):
    seeds = torch.rand(2, nodes, 1, generator=seeded(seed)).double()
    scores = torchsal.Ranker(random_graph(nodes, seed), alpha).average(seeds)
    assert (scores >= seeds.amin(1, True) - 1e-9).all() and (scores <= seeds.amax(1, True) + 1e-9).all()


@given(st.integers(0, 99))
def test_edges_are_the_references(seed):
    labels = torch.randperm(100, generator=seeded(seed)).view(1, 10, 10)
    assert np.array_equal(
        torchsal.edges(labels, torchsal.borders(labels, 100))[0], reference.adjacency(labels[0].numpy())
    )


def test_empty_superpixels_change_nothing(photos):
    labels = torchsal.slic(torchsal.to_lab(photos / 255), 64)
    model = torchsal.load("paper-low")
    torch.testing.assert_close(model(photos, labels=labels * 3 + 1), model(photos, labels=labels), atol=0.02, rtol=0)


def test_both_pcas_give_scikit_learns_distances(load, photos, device):
    features = load("paper", pca="none").trace(photos[1:2])["features"]
    exact = torch.pdist(torch.from_numpy(PCA(20, svd_solver="full").fit_transform(features[0])))
    state = torch.get_rng_state()
    distances = [
        torch.pdist(pca(features.to(device))[0]).cpu() for pca in (torchsal.pca_subspace, torchsal.pca_lowrank)
    ]
    for first, second in (distances, (distances[0], exact), (distances[1], exact)):
        assert (first - second).norm() / exact.norm() < 0.015
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(torchsal.pca_lowrank(features), torchsal.pca_lowrank(features.repeat(2, 1, 1))[1:])


@given(st.integers(0, 6))
def test_subspace_pca_keeps_the_distances_of_low_rank_features(rank):
    features = torch.rand(1, 50, rank, generator=seeded()) @ torch.rand(rank, 80, generator=seeded(1))
    torch.testing.assert_close(
        torch.pdist(torchsal.pca_subspace(features)[0]), torch.pdist(features[0]), atol=0.02, rtol=0
    )


def rank_on(features, seeds):
    labels = torch.arange(9).view(1, 3, 3).repeat_interleave(2, 1).repeat_interleave(2, 2)
    weights = torchsal.affinity(
        torchsal.pool(features, labels, 9), torchsal.edges(labels, torchsal.borders(labels, 9)), 0.5
    )
    return torchsal.rank(weights, seeds, 0.9, self_influence=False)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("side", [6, 4])
def test_gradients_flow_from_scores_to_features_and_seeds(side, layout):
    features = torch.rand(1, 2, side, side, generator=seeded()).double().requires_grad_()
    seeds = torch.rand(1, 9, 1, generator=seeded(1)).double().requires_grad_()
    assert gradcheck(lambda f, s: rank_on(f.contiguous(memory_format=layout), s), (features, seeds))


def test_patch_affinity_passes_gradcheck():
    features = torch.rand(1, 9, 3, generator=seeded()).double().requires_grad_()
    assert gradcheck(lambda f: torchsal.rank(torchsal.patch_affinity(f), torch.ones(1, 9, 1)), features)


def test_identical_features_have_finite_gradients():
    features, seeds = torch.ones(1, 2, 6, 6, requires_grad=True), torch.eye(9)[None, :, :1].requires_grad_()
    (rank_on(features, seeds).square().sum() + torchsal.patch_affinity(features.flatten(2).mT).sum()).backward()
    assert features.grad.isfinite().all() and seeds.grad.isfinite().all() and seeds.grad.any()


def test_the_subspace_converges_on_a_flat_spectrum():
    directions = [torch.linalg.qr(torch.randn(n, 150, generator=seeded(n)).double()).Q for n in (196, 905)]
    features = (directions[0] * 0.96 ** torch.arange(150) @ directions[1].T)[None]
    ours, exact = (
        torchsal.pca_subspace(features)[0],
        torch.from_numpy(PCA(20, svd_solver="full").fit_transform(features[0])),
    )
    assert (torch.pdist(ours) - torch.pdist(exact)).norm() < 0.003 * torch.pdist(exact).norm()


@pytest.mark.parametrize("alpha", [0.5, 0.9, 0.95])
@pytest.mark.parametrize("sharpness", [1, 30])
def test_iteration_in_float32_is_the_solve(alpha, sharpness):
    weights = (torch.rand(2, 60, 60, generator=seeded()) * sharpness).exp()
    weights = (weights + weights.mT) * (1 - torch.eye(60))
    seeds = torch.rand(2, 60, 3, generator=seeded(1)).round()
    ranks = propagate(weights / weights.sum(-1, keepdim=True), seeds, alpha)
    torch.testing.assert_close(ranks, torchsal.Ranker(weights, alpha).average(seeds).float(), atol=3e-5, rtol=0)
