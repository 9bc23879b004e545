import numpy as np
import pytest
import torch
from scipy import sparse

from unbraid.strastive._independence import gaussian_kernel, label_kernel, normalised_hsic, paper_hsic, whiten
from unbraid.strastive._loader import balancing_weights
from unbraid.strastive._permutation import Relabellings, signal_p_value
from unbraid.strastive._probes import edge_test
from unbraid.strastive._regression import fit_counts


def test_whitening_exposes_dependence_in_a_tiny_direction():
    torch.manual_seed(0)
    labels = torch.eye(2)[torch.arange(200) % 2]
    points = torch.randn(200, 2) * torch.tensor([1, 0.01])
    leaky = points + labels[:, [0]] * torch.tensor([0, 0.1])

    def dependence(x):
        return normalised_hsic(gaussian_kernel(x), label_kernel(labels))[0, 1]

    assert abs(dependence(whiten(points))) < 0.03
    assert abs(dependence(leaky)) < 0.03
    assert dependence(whiten(leaky)) > 0.4


def test_normalised_hsic_is_the_unbiased_estimator():
    def unbiased(k, m):  # Song et al. (2012), equation 5, without its constant factor.
        k, m, n = k * (1 - torch.eye(12)), m * (1 - torch.eye(12)), 12
        return (k @ m).trace() + k.sum() * m.sum() / (n - 1) / (n - 2) - 2 * (k @ m).sum() / (n - 2)

    torch.manual_seed(0)
    points = [torch.randn(12, 3, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    k, m = (torch.exp(-d / d.mean()) for d in ((x[:, None] - x).square().sum(dim=2) for x in points))
    expected = unbiased(k, m) / (unbiased(k, k) * unbiased(m, m)).sqrt()
    value = normalised_hsic(*map(gaussian_kernel, points))[0, 1]
    results = [(result, torch.autograd.grad(result, points)) for result in (value, expected)]
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-7)


def test_paper_hsic_is_the_trace_formula():
    torch.manual_seed(0)
    a, b = torch.randn(2, 12, 10)
    k, m = (torch.exp(-torch.cdist(x, x).square() / (2 * 4.3619)) for x in (a, b))
    h = torch.eye(12) - 1 / 12
    assert paper_hsic(a, b).item() == pytest.approx((k @ h @ m @ h).trace().item() / 11**2, rel=1e-3)


def test_weights_balance_the_target_within_a_background():
    target, background = np.repeat([0, 1, 0, 1, -1], [300, 100, 100, 300, 5]), np.repeat([0, 1], [400, 405])
    weights = balancing_weights([target], [background], 805)
    assert np.average(target[:400], weights=weights[:400]) == pytest.approx(0.5, abs=0.01)
    assert (weights[-5:] == 1).all()


def test_few_donors_give_an_exact_p_value():
    design = np.repeat([[0.0], [1.0]], 3, axis=0)
    relabellings = Relabellings.draw(np.arange(6), design, np.random.default_rng(0))
    assert signal_p_value(design, design, relabellings, cross_validated=False) == 1 / 20
    assert signal_p_value(design, -design, relabellings, cross_validated=False) == 1


def test_paired_labels_are_shuffled_within_donors():
    donors = np.repeat(np.arange(3), 2)
    relabellings = Relabellings.draw(donors, np.tile([[0.0], [1.0]], (3, 1)), np.random.default_rng(0))
    assert len(relabellings.orders) == 8
    assert (relabellings.orders % 2).reshape(8, 3, 2).sum(axis=2).tolist() == [[1, 1, 1]] * 8
    assert not relabellings.can_reject


def test_repeat_visits_keep_the_signal_between_donors():
    donors = np.repeat(np.arange(8), 2)
    ages = (10.0 * donors + np.tile([0, 1], 8))[:, None]
    relabellings = Relabellings.draw(donors, ages, np.random.default_rng(0))
    assert signal_p_value(ages, donors[:, None] * 1.0, relabellings, cross_validated=False) < 0.001


def test_out_of_fold_signal_keeps_its_error_rate():
    rng = np.random.default_rng(0)
    design, folds = np.repeat([[-1.0], [1.0]], 20, axis=0), np.arange(40) % 5
    relabellings = Relabellings.draw(np.arange(40), design, rng)
    p = []
    for _ in range(400):
        features = rng.normal(size=(40, 100))
        scores = ((features @ features.T) * (folds != folds[:, None])) @ design
        p.append([signal_p_value(design, scores, relabellings, cross_validated=flag) for flag in (True, False)])
    widened, naive = (np.array(p) <= 0.05).mean(axis=0)
    assert 0.02 < widened < 0.075 < naive


@pytest.mark.parametrize("paired", [False, True])
def test_gene_regression_is_calibrated_and_recovers_effects(paired):
    rng = np.random.default_rng(0)
    treated, groups = np.arange(12) % 2, (np.arange(12) // 2) * paired
    # Treated units are ten times as deep, which must not look like an effect.
    expected = np.outer(1 + 9 * treated, rng.lognormal(2, 1.5, 2000))
    effects = np.repeat([2.0, 0.0], [200, 1800])
    mean = expected * 2 ** np.outer(treated, effects) * rng.lognormal(0, 1, (6, 2000))[groups]
    result = fit_counts(rng.poisson(mean * rng.gamma(20, 1 / 20, mean.shape)), expected, treated[:, None] * 1.0, groups)
    assert 0.02 < (result["p_value"][200:] < 0.05).mean() < 0.07
    assert np.median(result["effect"][:200]) == pytest.approx(2, abs=0.1)
    assert 0.86 < ((result["lower"] < effects) & (effects < result["upper"])).mean() < 0.96


def test_edges_are_compared_within_pairs_of_groups():
    rng = np.random.default_rng(0)
    chain = sparse.diags([1.0, 1.0], [1, -1], (400, 400), format="csr").astype(bool)
    groups = np.arange(400) // 100
    assert edge_test(groups[:, None] * 10 + rng.normal(size=(400, 1)), chain, groups, rng)[0] == pytest.approx(
        0.5, abs=0.05
    )
    auc, p = edge_test(np.arange(400.0)[:, None], chain, groups, rng)
    assert auc > 0.98
    assert p == 1 / 200
