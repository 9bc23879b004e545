"""BuDDI's model of bulk expression, and its one likelihood. The method page has the same equations."""

from typing import Any, NamedTuple

import torch
from scvi.module.base import BaseModuleClass, LossOutput
from torch import Tensor, nn

from unbraid.buddi.mixture._codes import Codes, Contrast, measured_cells
from unbraid.buddi.mixture._constants import BROAD, DRIFT, EVENNESS, N_WITHIN, SIZES, SPREAD, TAIL_DF
from unbraid.buddi.mixture._gaussian import Integral, blur, gram, integrate, sharpen, subtract
from unbraid.buddi.mixture._prior import Evidence, default_groups, log_likelihoods


class GeneFit(NamedTuple):
    """The posterior means of each gene's own terms."""

    platform: Tensor
    correction: Tensor
    """Genes by states: how the profiles depart from the reference."""
    loadings: Tensor
    """Genes by latent factors, and then covariates."""
    variance: Tensor
    """Of the log expression, in the typical sample."""
    platform_scale: Tensor
    """The latent scale that gives the platform term its heavy tails."""
    noise: Tensor
    """The variance without counting noise, and with the subjects' own."""
    change: Tensor
    """The bulk's change along the contrast, beyond composition."""


class _Noise(NamedTuple):
    total: Tensor
    """Variances, genes by samples."""
    between_patients: Tensor
    """Their part that grows with the response."""
    biological_sd: Tensor
    group_sd: Tensor
    """Of the random intercepts."""
    prior_variance: Tensor


class BuDDIModule(BaseModuleClass):
    """Bulk expression as a sum over cell types, with a platform term, latent factors and responses.

    A batch of bulk holds every sample and some genes, because each gene's own terms are integrated out over the
    samples. A batch of pseudobulks holds some rows, whose proportions are known, and teaches how each type varies.
    The last state and the last type are the unknown cells.

    Parameters
    ----------
    type_of_state
        The number of each state's cell type.
    n_genes, n_effects, n_contrasts
        The genes, the design's effects, and those plus the named contrasts.
    n_loadings
        The latent factors, plus the covariates.

    Examples
    --------
    >>> isinstance(buddi.module, ub.buddi.BuDDIModule)
    True
    """

    needs_float64 = True
    type_of_state: Tensor
    to_cells: Tensor
    reference: Tensor
    reference_variance: Tensor
    type_scale: Tensor
    unseen: Tensor
    traits: Tensor
    markers: Tensor
    fitted: Tensor
    platform: Tensor
    correction: Tensor
    loadings: Tensor
    variance: Tensor
    platform_scale: Tensor
    noise: Tensor
    change: Tensor
    response: Tensor
    unassigned: Tensor
    responded: Tensor
    level_covariance: Tensor
    usual: Tensor
    unknown_size: Tensor
    unknown_floor: Tensor
    n_factors: Tensor
    leverage: Tensor

    def __init__(self, type_of_state: Tensor, n_genes: int, n_effects: int, n_contrasts: int, n_loadings: int) -> None:
        super().__init__()
        n_states, n_types = len(type_of_state) + 1, int(type_of_state.max()) + 2
        self.n_effects = n_effects
        buffers = {
            # Set from the reference and the bulk, before training.
            "type_of_state": nn.functional.pad(type_of_state, (0, 1), value=n_types - 1),
            "to_cells": torch.zeros(n_states - 1, n_types - 1),
            "reference": torch.zeros(n_genes, n_states),
            "reference_variance": torch.zeros(n_genes, n_states - 1),
            "type_scale": torch.ones(()),
            "unseen": torch.zeros(n_genes),
            "traits": torch.zeros(n_genes, 2),
            "markers": torch.zeros(n_genes, dtype=torch.bool),
            "fitted": torch.zeros(n_genes, dtype=torch.bool),
            # Posterior means. The likelihood is linearised about those of a gene's last visit.
            "platform": torch.zeros(n_genes),
            "correction": torch.zeros(n_genes, n_states),
            "loadings": torch.zeros(n_genes, n_loadings),
            "variance": torch.full((n_genes,), 0.02),
            "platform_scale": torch.ones(n_genes),
            "noise": torch.ones(n_genes),
            "change": torch.zeros(n_genes, n_effects),
            # Set after training, for new samples.
            "response": torch.zeros(n_genes, n_contrasts, n_types),
            "unassigned": torch.zeros(n_genes, n_effects),
            "responded": torch.zeros(n_contrasts, n_types, dtype=torch.bool),
            "level_covariance": torch.eye(n_states),
            "usual": torch.full((n_states,), 1 / n_states),
            "unknown_size": torch.ones(()),
            "unknown_floor": torch.zeros(()),
            "n_factors": torch.tensor(0),
        }
        for name, value in buffers.items():
            self.register_buffer(name, value)
        self.register_buffer("leverage", torch.zeros(n_genes), persistent=False)
        self.within = nn.Parameter(torch.zeros(n_genes, n_types - 1, N_WITHIN))
        self.platform_mean = nn.Parameter(torch.zeros(2))
        self.noise_trend = nn.Parameter(torch.zeros(2))
        # Logs of scales, all estimated. These values are only where the search starts.
        start = {"noise": -2.0, "counting": 0.0, "df": 1.5, "platform": -0.5, "mismatch": -1.0}
        start |= {"pseudobulk": -2.0, "within": -1.0, "patients": -2.0}
        self.log_scale = nn.ParameterDict({name: torch.tensor(value) for name, value in start.items()})
        self.log_group_sd = nn.Parameter(torch.zeros(2))
        self.log_weights = nn.Parameter(torch.full((n_effects, n_types * len(SIZES)), -9.0))

    def by_type(self, values: Tensor) -> Tensor:
        """Sum the last axis from states to types."""
        n_types = self.response.shape[2]
        if len(self.type_of_state) == n_types:
            return values
        return values.new_zeros(*values.shape[:-1], n_types).index_add(-1, self.type_of_state, values)

    def parts(
        self, genes: Tensor, log_proportions: Tensor, change: Tensor | None = None, *, corrected: bool = True
    ) -> Tensor:
        """Return genes by samples by states: the expression that each state contributes, before the platform.

        `log_proportions` is samples by states, or has genes as a first axis. `change` is genes by samples by types,
        in logs. Profiles are the bulk's if they are `corrected`, and otherwise the reference's.
        """
        profiles = self.reference[genes] + self.correction[genes] * corrected
        parts = profiles.exp()[:, None] * log_proportions.exp()
        return parts if change is None else parts * change.exp()[..., self.type_of_state]

    def within_change(self, genes: Tensor, within: Tensor) -> Tensor:
        """Decode the sample space (samples by known types by directions) to a `change` for :meth:`parts`."""
        return nn.functional.pad(torch.einsum("gkd,skd->gsk", self.within[genes], within), (0, 1))

    def _get_inference_input(self, tensors: dict[str, Any]) -> dict[str, Any]:
        return {"codes": tensors["codes"], "rows": tensors.get("rows"), "proportions": tensors.get("proportions")}

    def inference(self, codes: Codes, rows: Tensor | None = None, proportions: Tensor | None = None) -> dict[str, Any]:
        """Return the bulk samples' latent variables or, given `rows` of known `proportions`, the pseudobulks'."""
        if proportions is not None:
            return {"known": proportions.log(), "within": codes.pseudobulks[rows]}
        return dict(zip(("known", "unknown", "shifting"), codes.proportions(), strict=True))

    def _get_generative_input(self, tensors: dict[str, Any], inference_outputs: dict[str, Any]) -> dict[str, Any]:
        return {"genes": tensors["genes"], **inference_outputs}

    def generative(self, genes: Tensor, **latent: Tensor) -> dict[str, Tensor]:
        """Return the `mixture` (genes by samples) without a response, and each state's `fractions` of it."""
        if "within" in latent:
            log_proportions = nn.functional.pad(latent["known"], (0, 1), value=-torch.inf)
            parts = self.parts(genes, log_proportions, self.within_change(genes, latent["within"]), corrected=False)
        else:
            # Only markers tell a sample's proportions: other genes differ so little between types that a small bias
            # of the platform, shared by thousands of them, would outvote the markers. But all genes tell how the
            # proportions shift with the design, since a response can change most of a type's markers.
            free, fixed = (
                torch.cat([latent[key], latent["unknown"]], 1).log_softmax(1) for key in ("known", "shifting")
            )
            parts = self.parts(genes, torch.where(self.markers[genes, None, None], free, fixed))
        mixture = parts.sum(2)
        return {"mixture": mixture, "fractions": parts / mixture[..., None]}

    def evidence(
        self, counts: Tensor, genes: Tensor, codes: Codes, decoded: dict[str, Tensor], contrast: Contrast | None
    ) -> tuple[Evidence, GeneFit]:
        """Integrate out each gene's platform term, profiles, loadings and variance, and leave its response.

        `counts` is genes by samples, and `decoded` what :meth:`generative` gives for them.
        """
        scale, fractions = {name: log.exp() for name, log in self.log_scale.items()}, decoded["fractions"]
        (n_genes, n_samples), n_factors = counts.shape, codes.slack.shape[1]
        log_mean = decoded["mixture"].log() + codes.depth + codes.scale / 4
        expected = log_mean.detach().softmax(1) * counts.sum(1, keepdim=True).clamp(min=1)
        platform_mean = self.platform_mean[0] + self.platform_mean[1] * self.traits[genes, 0]
        # Unknown cells get their profile from the controls alone, or they could take the shape of any response.
        is_control = 1 - codes.effects.abs().sum(1, keepdim=True).clamp(max=1)
        profile = torch.cat([fractions[..., :-1], fractions[..., -1:] * is_control], 2)
        data = log_counts(counts, expected) - log_mean - platform_mean[:, None]
        data = data + (profile @ self.correction[genes, :, None])[..., 0]
        noise = self._noise(genes, codes, fractions, expected, scale)

        # Like any other type, unknown cells share most genes with the rest and have a few of their own: Student's t.
        unknown = (TAIL_DF * self.type_scale**2 + self.correction[genes, -1:].square()) / (TAIL_DF - 1)
        profile_variance = torch.cat([self.reference_variance[genes] + scale["mismatch"] ** 2, unknown], 1)
        shared, typed = torch.cat([codes.apart_from_design(codes.slack), codes.covariates], 1), self.by_type(fractions)
        columns = [torch.ones_like(data)[..., None], profile, shared.expand(n_genes, -1, -1)]
        columns += [] if contrast is None else [typed * other[:, None] for other in contrast.others.T]
        platform_sd = scale["platform"] * self.platform_scale[genes, None].sqrt()
        sd = torch.cat([platform_sd, profile_variance.sqrt(), noise.biological_sd.expand(-1, n_factors)], 1)
        n_vague = sum(column.shape[2] for column in columns) - sd.shape[1]
        sd = nn.functional.pad(sd, (0, n_vague), value=BROAD)
        if contrast is not None:
            if contrast.baseline is not None:
                typed = nn.functional.normalize(typed * contrast.baseline[genes, None].exp(), p=1, dim=2)
            columns += [contrast.column.expand(n_genes, -1)[..., None], typed * contrast.strength[:, None]]
        matrix, log_determinant = gram(
            torch.cat([*columns, data[..., None]], 2), 1 / noise.total, codes.groups, noise.group_sd
        )
        integral = integrate(matrix, sd)
        matrix, log_determinant = integral.gram, log_determinant + integral.log_determinant
        if contrast is not None:  # Patients' differences average zero, or they could stand in for the response itself.
            matrix, gain = sharpen(matrix, 1 / (contrast.column.square() / (noise.between_patients + 1e-8)).sum(1))
            log_determinant = log_determinant + gain

        df, scatter = scale["df"], scale["df"] * noise.prior_variance / self.variance[genes]
        with torch.no_grad():
            # Vague terms use up samples, as in REML. Or their prior, which is too wide, would count as noise.
            left = integral.variance(torch.eye(sd.shape[1], device=sd.device)[:, sd.shape[1] - n_vague :])
        df_total = df + (n_samples - (1 - left / BROAD**2).sum(1)) * (1 - self.leverage[genes])
        with torch.no_grad():  # The gene's own terms, under a vague prior on its response.
            vague = integrate(matrix, data.new_full((n_genes, matrix.shape[1] - 1), BROAD))
            used = (1 - vague.variance(torch.eye(matrix.shape[1] - 1, device=data.device)) / BROAD**2).sum(1)
            mean = integral.mean(vague.mean(matrix[:, 0, :0]).double())
            platform, correction, loadings, _ = mean.tensor_split(
                [1, 1 + profile.shape[2], 1 + profile.shape[2] + shared.shape[1]], 1
            )
            ratio = (scatter + vague.gram[:, 0, 0].float()) / (df_total - used * (1 - self.leverage[genes]))
            fit = GeneFit(
                platform=platform_mean + platform[:, 0],
                correction=correction,
                loadings=loadings,
                variance=self.variance[genes] * ratio,
                platform_scale=1 + (platform[:, 0] / scale["platform"]).square() / TAIL_DF,
                noise=ratio * (noise.biological_sd[:, 0].square() + noise.group_sd.square().sum(1)),
                change=(matrix[:, 0, -1] / matrix[:, 0, 0]).float(),
            )
        weights = torch.ones_like(data[0]) if contrast is None else contrast.column.abs()
        typed = torch.einsum("gsk,s->gk", typed, weights / weights.sum())
        if contrast is not None:
            matrix, error = _without_chance(matrix, integral, 1 + profile.shape[2], fit.change, contrast)
            blurred = blur(matrix, _errors_of_response(error, fit.change, typed.detach()))
            matrix, log_determinant = blurred.gram[:, 1:, 1:], log_determinant + blurred.log_determinant

        by_state = fractions.detach().mean(1)
        type_variance = self.by_type(by_state * profile_variance.clamp(max=1)) / self.by_type(by_state).clamp(min=1e-20)
        evidence = Evidence(
            gram=matrix,
            fractions=typed,
            profile_variance=type_variance.detach(),
            unseen=self.unseen[genes],
            prior_scatter=scatter,
            df=df_total,
            normaliser=(df_total / 2).lgamma() - (df / 2).lgamma() + (df * scatter.log() - log_determinant) / 2,
        )
        return evidence, fit

    def _noise(
        self, genes: Tensor, codes: Codes, fractions: Tensor, expected: Tensor, scale: dict[str, Tensor]
    ) -> _Noise:
        """Return the noise at each gene's last estimate of its variance."""
        within = self.by_type(fractions.detach().mean(1))[:, :-1, None] * self.within[genes].detach()
        biological = (scale["noise"] * (self.traits[genes] @ self.noise_trend / 4).exp()).square()
        biological = biological + scale["within"] * within.square().sum((1, 2))
        noise = (biological[:, None] + scale["counting"] / (expected + 1)) * (codes.noise - codes.noise.mean()).exp()
        prior_variance = noise.log().mean(1).exp()
        own = (self.variance[genes] / prior_variance)[:, None]
        # Patients differ in how far each gene responds. Without this, a few of them could match any type's proportions.
        patients, sd = (
            (scale["patients"] * self.change[genes] @ codes.effects.T).square(),
            (own * biological[:, None]).sqrt(),
        )
        return _Noise(
            own * noise + patients, patients, sd, sd * self.log_group_sd[: len(codes.groups)].exp(), prior_variance
        )

    @torch.no_grad()
    def update_leverage(self, codes: Codes) -> None:
        """Find the share of each training gene's degrees of freedom that the samples' codes use up.

        Without that, a spare factor would follow one gene exactly, and that gene would seem to have no noise.
        """
        genes = self.fitted.nonzero()[:, 0]
        is_marker, profiles = self.markers[genes, None], self.reference[genes] + self.correction[genes]
        columns = [self.loadings[genes, : codes.slack.shape[1]], (profiles + codes.level).softmax(1) * is_marker]
        visits = 1 / torch.where(is_marker, is_marker.sum(), (~is_marker).sum())
        jacobian = nn.functional.pad(torch.cat(columns, 1), (0, 1), value=1.0)
        jacobian = (jacobian * (visits / self.variance[genes, None]).sqrt()).double()
        inverse = torch.linalg.pinv(jacobian.T @ jacobian, hermitian=True)
        self.leverage[genes] = (jacobian @ inverse * jacobian).sum(1).float()

    @torch.no_grad()
    def remember(self, genes: Tensor, fit: GeneFit, effect: int) -> None:
        """Move the point of linearisation towards the posterior, by a step short enough for it to hold."""
        fit = fit._replace(
            correction=self.correction[genes] + 0.7 * (fit.correction - self.correction[genes]).clamp(-1, 1)
        )
        for name in ("platform", "correction", "loadings", "variance", "platform_scale", "noise"):
            getattr(self, name)[genes] = getattr(fit, name)
        self.change[genes, effect : effect + 1] = fit.change[:, None]

    def loss(
        self, tensors: dict[str, Any], inference_outputs: dict[str, Any], generative_outputs: dict[str, Tensor]
    ) -> LossOutput:
        """Return minus the log likelihood of a batch, and minus the log prior of the codes, both for one gene."""
        counts, genes, codes = tensors["X"], tensors["genes"], tensors["codes"]
        if "proportions" in tensors:
            penalty = inference_outputs["within"].square().sum() / 2
            log_likelihood = self._pseudobulk_likelihood(counts, generative_outputs["mixture"])
            log_likelihood = log_likelihood - tensors["share"] * self.within[genes].square().sum((1, 2)) / 2
        else:
            effect = tensors["effect"] % max(self.n_effects, 1)
            contrast = codes.contrast(effect) if self.n_effects else None
            self.update_leverage(codes)
            evidence, fit = self.evidence(counts, genes, codes, generative_outputs, contrast)
            log_likelihood = evidence.unchanged[:, 0]
            if contrast is not None:
                prior = nn.functional.pad(self.log_weights[effect], (1, 0)).log_softmax(0)
                # Unknown cells get no response of their own yet, or their proportion would learn to be its strength.
                alone, together = default_groups(evidence.fractions.shape[1], counts.device)
                log_likelihood = (log_likelihoods(evidence, [alone[:-1], together]) + prior).logsumexp(1)
            self.remember(genes, fit, effect)
            known = inference_outputs["known"]
            measured, cells = measured_cells(known, self.to_cells, codes.measured)
            # Each sample's prior is about the mean proportions. A fixed one would add up over the samples.
            mean = known.exp().mean(0)
            log_prior = EVENNESS * mean.log().sum() + len(mean) * (known @ mean.detach()).sum()
            penalty = codes.noise.square().sum() / 2 - log_prior - (measured * (cells + 1e-9).log()).sum()
        penalty = penalty / self.fitted.sum()
        return LossOutput(
            loss=penalty - log_likelihood.mean(),
            reconstruction_loss=-log_likelihood,
            kl_local=penalty.expand(len(genes)),
        )

    def _pseudobulk_likelihood(self, counts: Tensor, mixture: Tensor) -> Tensor:
        """Score pseudobulks, which have no platform term, factors or response, given their depths and genes' levels."""
        expected = counts.sum(1, keepdim=True) * counts.sum(0) / counts.sum() + 1e-3
        residuals = log_counts(counts, expected) - mixture.log()
        residuals = residuals - residuals.mean(1, keepdim=True)
        residuals = residuals - residuals.median(0).values
        variance = self.log_scale["pseudobulk"].exp().square() + 1 / (expected + 1)
        return -(variance.log() + (TAIL_DF + 1) * (residuals.square() / (TAIL_DF * variance)).log1p()).sum(1) / 2


def _without_chance(
    matrix: Tensor, integral: Integral, first_factor: int, change: Tensor, contrast: Contrast
) -> tuple[Tensor, Tensor]:
    """Subtract what the factors' differences predict, and return the SD of that too.

    `matrix` is of the contrast's column, `θ` and the data.
    """
    pad, n_types = nn.functional.pad, matrix.shape[1] - 2
    factors = torch.eye(integral.sd.shape[1], device=change.device).narrow(1, first_factor, len(contrast.difference))
    with torch.no_grad():  # The loadings come from the residuals alone.
        loadings = integral.mean(pad(change[:, None], (0, n_types)).double()) @ factors
        error = integral.variance(factors @ contrast.chance).sum(1)
        error = (error + (loadings @ contrast.uncertainty).square().sum(1)) * matrix[:, 0, 0]
    matrix = subtract(matrix, pad((loadings @ contrast.difference)[:, None], (0, n_types)))
    # As a multiple of the gene's own error, it follows the noise when the gradient changes that.
    return matrix, (error / matrix[:, 0, 0] + 1e-12).sqrt().float()


def _errors_of_response(chance: Tensor, change: Tensor, fractions: Tensor) -> Tensor:
    """Return the errors that no number of samples removes, as directions in the contrast's coefficient and `θ`.

    These are the `chance` differences, each type's drift, and what first order leaves out of how a `change` follows
    each type's log proportion. The last leaves the size of the change as it is.
    """
    pad, identity = nn.functional.pad, torch.eye(fractions.shape[1], device=fractions.device)
    slopes = (identity / fractions[:, None].clamp(min=1e-6) - 1) * SPREAD**2 * (-change).expm1()[:, None, None]
    own = torch.cat([DRIFT * identity.expand_as(slopes), slopes], 2)
    return torch.cat([pad(chance[:, None, None], (0, 0, 0, len(identity))), pad(own, (0, 0, 1, 0))], 2)


def log_counts(counts: Tensor, expected: Tensor) -> Tensor:
    """Return `log(counts + 1)`, less its bias for `log(expected)`, so that depth cannot pass for a change."""
    return counts.log1p() - expected.reciprocal().log1p() + expected / (2 * (expected + 1).square())
