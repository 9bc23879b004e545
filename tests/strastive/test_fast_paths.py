import os
import subprocess
import sys
from copy import deepcopy

import numpy as np
import pytest
import torch
from lightning import Callback
from scipy import sparse
from scvi.distributions import NegativeBinomial, ZeroInflatedNegativeBinomial

from unbraid.strastive._inputs import GeneLayer, Inputs, Normaliser, dropout_mask
from unbraid.strastive.kernels._likelihoods import CountDecoder
from unbraid.strastive.kernels._sparse import SparseRows


def as_rows(counts):
    return SparseRows.of(sparse.csr_matrix(counts.numpy()))


@pytest.mark.parametrize("kind", ["zinb", "nb", "poisson"])
@pytest.mark.parametrize("sizes", [[45], [37, 8]])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["compiled", "torch"])
def test_likelihood_and_gradients_match_scvi_tools(kind, sizes, dtype):
    torch.manual_seed(0)
    counts = torch.poisson(torch.randn(11, 45, dtype=torch.float64).mul(2.5).exp())
    counts[0, 1:-1], counts[:, [0, -1]] = 0, 1
    library = torch.stack([block.sum(dim=1) for block in counts.split(sizes, dim=1)], dim=1)
    hidden = torch.randn(11, 5, dtype=torch.float64).mul(3).requires_grad_()
    decoder = CountDecoder(5, sizes, kind).double()
    if kind != "poisson":
        torch.nn.init.normal_(decoder.log_theta, std=3)
    blocks = decoder.share_logits(hidden).split(sizes, dim=1)
    mu = torch.cat([block.softmax(dim=1) * library[:, [i]] for i, block in enumerate(blocks)], dim=1)
    if kind == "poisson":
        reference = torch.distributions.Poisson(mu)
    elif kind == "nb":
        reference = NegativeBinomial(mu=mu, theta=decoder.log_theta.exp())
    else:
        logits = decoder.dropout_logits(hidden)
        reference = ZeroInflatedNegativeBinomial(mu=mu, theta=decoder.log_theta.exp(), zi_logits=logits)
    theirs, copy = reference.log_prob(counts).sum(dim=1), deepcopy(decoder).to(dtype)
    ours = copy.log_likelihood(as_rows(counts.to(dtype)), hidden.to(dtype), library.to(dtype))
    cells = zip(*(tensor.to(dtype).split(1) for tensor in (counts, hidden, library)), strict=True)
    each = torch.stack([copy.log_likelihood(as_rows(cell), *rest) for cell, *rest in cells])
    torch.testing.assert_close((ours.double(), each.double()), (theirs.mean(), theirs), rtol=2e-5, atol=2e-4)
    gradients = [
        torch.autograd.grad(value.mean() * 7, [hidden, *module.parameters()])
        for value, module in ((ours, copy), (theirs, decoder))
    ]
    torch.testing.assert_close(*gradients, rtol=2e-4, atol=1e-3, check_dtype=False)


@pytest.mark.parametrize("training", [True, False])
def test_the_sparse_first_layer_equals_the_dense_one(training, monkeypatch):
    torch.manual_seed(0)
    counts = torch.poisson(torch.full((30, 700), 0.2)).index_fill(1, torch.tensor(0), 1)
    normaliser, layer, upstream = Normaliser([700]), GeneLayer(700, 9, 0.5).train(training), torch.randn(30, 9)
    normaliser.fit([as_rows(counts)])
    inputs = normaliser(as_rows(counts))
    logged = (counts / counts.sum(dim=1, keepdim=True) * counts.sum(dim=1).median()).log1p()
    torch.testing.assert_close(inputs.dense, (logged - logged.mean(dim=0)) / normaliser.scale)

    def run():
        torch.manual_seed(1)
        output = layer(inputs)
        return output, torch.autograd.grad(output, layer.weight, upstream)

    assert inputs.is_sparse
    fast = run()
    monkeypatch.setattr(Inputs, "is_sparse", False)
    torch.testing.assert_close(fast, run())
    assert torch.allclose(fast[0], inputs.dense @ layer.weight, atol=1e-5) != training


@pytest.mark.parametrize("missing", [False, True])
def test_the_compiled_normaliser_equals_torchs(missing):
    torch.manual_seed(0)
    counts = torch.poisson(torch.randn(20, 30).mul(2).exp())
    counts[3, 22:], counts[4, :22] = 0, 0
    normaliser, present = Normaliser([22, 8]), torch.arange(30) % 7 > 0 if missing else None
    normaliser.fit([as_rows(counts)])
    fast, plain = normaliser(as_rows(counts), present), normaliser.double()(as_rows(counts.double()), present)
    torch.testing.assert_close((fast.dense, fast.library), (plain.dense.float(), plain.library.float()))


def test_compiled_dropout_equals_torchs():
    masks = []
    for dtype in (torch.float32, torch.float64):
        torch.manual_seed(0)
        masks.append(dropout_mask(torch.empty(0, dtype=dtype), (301, 99), 0.25))
    torch.testing.assert_close(*masks, check_dtype=False, rtol=1e-6, atol=0)
    assert (masks[0] == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    assert masks[0].mean() == pytest.approx(1, abs=0.02)


def test_sparse_rows_may_repeat_and_be_empty():
    matrix = sparse.csr_matrix(np.array([[0, 2, 0], [0, 0, 0], [1, 0, 3]], np.float32))
    rows = np.array([2, 1, 0, 2, 1])
    np.testing.assert_array_equal(SparseRows.of(matrix, rows).to_dense(), matrix.toarray()[rows])


@pytest.mark.parametrize("count", [1, 7, 64, 5000])
def test_thinned_counts_are_binomial(count):
    rows = as_rows(torch.full((2, 20_000), float(count)))
    whole, thinned = rows.thinned(np.array([1.0, 0.1]), np.random.default_rng(0)).to_dense().numpy()
    assert (whole == count).all()
    assert (thinned.mean(), thinned.var()) == pytest.approx((0.1 * count, 0.09 * count), rel=0.06)


def test_a_frozen_encoder_stays_as_it_is(cells, build):
    class Freeze(Callback):
        def on_train_epoch_start(self, trainer, plan):
            plan.module.encoders["background"].requires_grad_(False).eval()

    model = build(cells)
    before = deepcopy(model.module.encoders["background"].state_dict())
    model.train(1, callbacks=[Freeze()], enable_progress_bar=False)
    torch.testing.assert_close(model.module.encoders["background"].state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("broken", ["share_logits.bias", "dropout_logits.bias", "log_theta"])
def test_nan_reaches_the_likelihood(broken):
    decoder = CountDecoder(2, [20], "zinb")
    decoder.get_parameter(broken).data[3] = torch.nan
    assert decoder.log_likelihood(as_rows(torch.eye(20)[:2]), torch.ones(2, 2), torch.ones(2, 1)).isnan()


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_kernels_follow_torchs_threads_and_survive_a_fork():
    code = """
import os, numba, torch
from scipy import sparse
from unbraid.strastive.kernels._sparse import SparseRows
from unbraid.strastive._inputs import Normaliser

def run(n_threads):
    torch.set_num_threads(n_threads)
    return Normaliser([3])(SparseRows.of(sparse.eye(3, format="csr", dtype="float32"))).library.sum().item()

print(run(2), torch.get_num_threads(), numba.get_num_threads(), flush=True)
if not os.fork():
    os._exit(int(run(1)))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    environment = os.environ | {"NUMBA_NUM_THREADS": "3"}
    run = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=300)
    assert run.stdout.split() == ["3.0", "2", "3", "3"], run.stderr
