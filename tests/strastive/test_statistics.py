import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse

from unbraid._stats._permutation import Relabellings
from unbraid.strastive import Covariate
from unbraid.strastive._independence import WHITENING_FLOOR, dependence, paper_hsic
from unbraid.strastive.data._loader import balancing_weights
from unbraid.strastive.evaluation._probes import edge_test
from unbraid.strastive.evaluation._signal import HeldOut
from unbraid.strastive.genes._comparisons import Replicates
from unbraid.strastive.genes._count_test import Changes


def test_whitening_exposes_dependence_in_a_tiny_direction():
    torch.manual_seed(0)
    labels = torch.eye(2)[torch.arange(200) % 2]
    points = torch.randn(200, 2) * torch.tensor([1, 0.01])
    leaky = points + labels[:, [0]] * torch.tensor([0, 0.1])

    # The first space is whitened, and the second is not.
    assert abs(dependence(points, points, [labels])[0, 2]) < 0.03
    whitened, plain = dependence(leaky, leaky, [labels])[:, 2]
    assert abs(plain) < 0.03 < 0.4 < whitened


def test_normalised_hsic_is_the_unbiased_estimator():
    def unbiased(k, m):  # Song et al. (2012), equation 5, without its constant factor.
        k, m, n = k * (1 - torch.eye(12)), m * (1 - torch.eye(12)), 12
        return (k @ m).trace() + k.sum() * m.sum() / (n - 1) / (n - 2) - 2 * (k @ m).sum() / (n - 2)

    def whiten(x):
        covariance = x.T.cov()
        factor = torch.linalg.cholesky(covariance + WHITENING_FLOOR * covariance.trace() * torch.eye(3))
        return x @ factor.inverse().T

    torch.manual_seed(0)
    points = [torch.randn(12, width, dtype=torch.float64, requires_grad=True) for width in (3, 5)]
    label = torch.randn(12, 2, dtype=torch.float64)
    distances = ((x[:, None] - x).square().sum(dim=2) for x in (whiten(points[0]), points[1]))
    u, z = (torch.exp(-d / d.mean()) for d in distances)
    expected = [unbiased(k, m) / (unbiased(k, k) * unbiased(m, m)).sqrt() for k, m in ((u, z), (z, label @ label.T))]
    values = dependence(*points, [label])[[0, 1], [1, 2]]
    results = [(result, torch.autograd.grad(result.sum(), points)) for result in (values, torch.stack(expected))]
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-7)


def test_the_gradient_of_dependence_is_that_of_its_value():
    torch.manual_seed(0)
    points = [torch.randn(12, width, dtype=torch.float64, requires_grad=True) for width in (3, 5)]
    labels = [torch.randn(12, width, dtype=torch.float64) for width in (1, 2)]
    assert torch.autograd.gradcheck(lambda *spaces: dependence(*spaces, labels), points)


def test_cells_of_one_bag_are_no_dependence():
    torch.manual_seed(0)
    bags = torch.arange(128) // 8
    draws = [[torch.randn(16, 3)[bags] for _ in range(3)] for _ in range(30)]
    aware, naive = (np.mean([dependence(u, z, [y], b)[0, 1:].mean() for u, z, y in draws]) for b in (bags, None))
    assert abs(aware) < 0.03 < 0.15 < naive


def test_paper_hsic_is_the_trace_formula():
    torch.manual_seed(0)
    a, b = torch.randn(2, 12, 10)
    k, m = (torch.exp(-torch.cdist(x, x).square() / (2 * 4.3619)) for x in (a, b))
    h = torch.eye(12) - 1 / 12
    assert paper_hsic(a, b).item() == pytest.approx((k @ h @ m @ h).trace().item() / 11**2, rel=1e-3)


def test_weights_balance_the_target_within_a_background():
    target, background = np.repeat([0, 1, 0, 1, -1], [300, 100, 100, 300, 5]), np.repeat([0, 1], [400, 405])
    weights = balancing_weights([target], [background], np.ones(805))
    assert np.average(target[:400], weights=weights[:400]) == pytest.approx(0.5, abs=0.01)
    assert (weights[-5:] == 1).all()


def judge(values, scores, donors=None, types=None, batch=None, folds=False):
    """Test predictions of a number, with one cell in each unit."""
    n = len(values)
    return HeldOut(
        Covariate("y", "target", "continuous"),
        pd.Series(values, dtype=float),
        np.asarray(scores, float).reshape(n, 1),
        pd.Series(np.arange(n) if donors is None else donors),
        types if types is None else pd.Series(types),
        np.ones((n, 1)) if batch is None else np.eye(2)[batch],
        folds,
    ).test(np.random.default_rng(0))


def test_few_donors_give_an_exact_p_value():
    design = np.repeat([0.0, 1.0], 3)
    assert (judge(design, design)["p_value"][0], judge(design, -design)["p_value"][0]) == (1 / 20, 1)
    assert judge(design[1:], design[1:])["verdict"][0] == "undetermined"


def test_paired_labels_are_shuffled_within_donors():
    donors = np.repeat(np.arange(3), 2)
    relabellings = Relabellings.draw(donors, np.tile([[0.0], [1.0]], (3, 1)), np.random.default_rng(0))
    assert len(relabellings.orders) == 8
    assert (relabellings.orders % 2).reshape(8, 3, 2).sum(axis=2).tolist() == [[1, 1, 1]] * 8


def test_repeat_visits_keep_the_signal_between_donors():
    donors = np.repeat(np.arange(8), 2)
    assert judge(10.0 * donors + np.tile([0, 1], 8), donors, donors)["p_value"][0] < 0.001


def test_predictions_that_follow_a_batch_are_no_signal():
    y = np.arange(40) % 2
    batch = y ^ (np.arange(40) % 7 == 3)
    scores = batch + np.random.default_rng(0).normal(0, 0.2, 40)
    assert judge(y, scores)["signal"][0]
    assert not judge(y, scores, batch=batch)["signal"][0]


def test_out_of_fold_signal_keeps_its_error_rate_over_cell_types(monkeypatch):
    monkeypatch.setattr("unbraid._stats._permutation.N_PERMUTATIONS", 200)
    monkeypatch.setattr(HeldOut, "_describe", lambda *_: {})
    rng, y, folds = np.random.default_rng(0), np.repeat([-1.0, 1.0], 20), np.arange(40) % 5
    calls = []
    for _ in range(150):
        features = rng.normal(size=(3, 40, 30))
        scores = ((features @ features.swapaxes(1, 2)) * (folds != folds[:, None])) @ y
        cells = np.tile(y, 3), scores, np.tile(np.arange(40), 3), np.repeat(list("abc"), 40)
        calls.append([judge(*cells, folds=flag)["signal"].any() for flag in (True, False)])
    widened, naive = np.mean(calls, axis=0)
    assert widened < 0.08 < naive


@pytest.mark.parametrize("paired", [False, True])
def test_gene_regression_is_calibrated_and_recovers_effects(paired):
    rng = np.random.default_rng(0)
    treated, groups = np.arange(12) % 2, (np.arange(12) // 2) * paired
    # Treated units are ten times as deep, which must not look like an effect.
    expected = np.outer(1 + 9 * treated, rng.lognormal(2, 1.5, 2000))
    effects = np.repeat([2.0, 0.0], [200, 1800])
    mean = expected * 2 ** np.outer(treated, effects) * rng.lognormal(0, 1, (6, 2000))[groups]
    chosen = Replicates(np.arange(12), groups, treated[:, None] - 0.5)
    result = Changes.fit(rng.poisson(mean * rng.gamma(20, 1 / 20, mean.shape)), expected, chosen).table()
    assert 0.02 < (result["p"][200:] < 0.05).mean() < 0.07
    assert np.median(result["log2fc"][:200]) == pytest.approx(2, abs=0.1)
    assert 0.86 < ((result["lower"] < effects) & (effects < result["upper"])).mean() < 0.96


def test_edges_are_compared_within_pairs_of_groups():
    rng = np.random.default_rng(0)
    chain = sparse.diags([1.0, 1.0], [1, -1], (400, 400), format="csr").astype(bool)
    groups = np.arange(400) // 100
    assert edge_test(groups[:, None] * 10 + rng.normal(size=(400, 1)), chain, groups, rng)[0][0] == pytest.approx(
        0.5, abs=0.05
    )
    (auc,), (p,) = edge_test(np.arange(400.0)[:, None], chain, groups, rng)
    assert auc > 0.98
    assert p == 1 / 200
