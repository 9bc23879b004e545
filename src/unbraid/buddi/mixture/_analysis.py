"""After training: every gene's posterior under the fitted likelihood, and the verdicts."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from unbraid.buddi.data._study import Study
from unbraid.buddi.mixture._codes import Codes, Contrast, measured_cells
from unbraid.buddi.mixture._constants import BROAD, SYSTEMATIC
from unbraid.buddi.mixture._factors import due_to_chance, principal_axes
from unbraid.buddi.mixture._levels import Errors, centre, corrected, discount_slopes, fit_errors, rarest, with_doubt
from unbraid.buddi.mixture._module import BuDDIModule, GeneFit
from unbraid.buddi.mixture._posterior import Posterior, posterior
from unbraid.buddi.mixture._prior import Evidence
from unbraid.buddi.mixture._samples import fit_samples, genes_to_fit, response_terms
from unbraid.buddi.mixture._stages import Stages
from unbraid.buddi.mixture._verdicts import LEVEL, both_ways, hypotheses, p_values, significant, similar_sets

_VALUES = 3_000_000
_LINEARISATIONS = 4
_NO_READS = -30.0


class Answer(NamedTuple):
    """What was found for one contrast."""

    posterior: Posterior
    """For the modelled genes, with the unknown cells as the last type."""
    evidence: Tensor
    """Each known type's log e-value."""
    ruled_out: Tensor
    groups: list[list[int]]
    """Sets of types of which one or more responded, though none has a `yes`."""
    contrast: Contrast


@dataclass
class Analysis:
    """Completes a trained module with the posteriors of all its genes."""

    module: BuDDIModule
    codes: Codes
    study: Study

    def __post_init__(self) -> None:
        genes = self.study.metadata.genes
        self.genes = torch.from_numpy(np.flatnonzero(genes["measured"] & genes["has_reads"])).to(self.module.device)
        self.informative = torch.from_numpy(self.study.informative).to(self.module.device)[self.genes]
        self.factors = self.codes.apart_from_design(self.codes.slack).detach()

    @torch.no_grad()
    def run(self, checkpoint_dir: str | os.PathLike[str] | None = None) -> list[Answer]:
        """Fill the module's posterior means, and return an answer for each contrast.

        With a `checkpoint_dir`, the work resumes after the pass over the genes, or after the last finished contrast.
        """
        stages, answers = Stages(self.module, self.study, checkpoint_dir), []
        self.module.update_leverage(self.codes)
        if (saved := stages.resume()) is None:
            self._fit_genes()
            stages.keep([])
        for found, *verdicts, contrast in saved or []:
            answers.append(Answer._make([Posterior(*found), *verdicts, Contrast(*contrast)]))
        for index, (effect, baseline) in list(enumerate(self.study.metadata.comparisons))[len(answers) :]:
            answers.append(self._answer(index, effect, baseline))
            stages.keep([[list(answer.posterior), *answer[1:-1], list(answer.contrast)] for answer in answers])
        return answers

    def _fit_genes(self) -> None:
        module = self.module
        module.platform[~torch.isin(torch.arange(len(module.platform), device=module.device), self.genes)] = _NO_READS
        for genes, counts in self._blocks():
            for turn in range(_LINEARISATIONS + module.n_effects):
                effect = turn % max(module.n_effects, 1)
                contrast = self.codes.contrast(effect) if module.n_effects else None
                module.remember(genes, self._evidence(genes, counts, contrast)[1], effect)
        self._standardise_loadings()
        self._describe_levels()
        module.responded[:], module.response[:] = False, 0

    def _blocks(self) -> Iterator[tuple[Tensor, Tensor]]:
        width = self.module.loadings.shape[1] + self.module.reference.shape[1] * (2 + self.module.n_effects)
        for genes in self.genes.split(max(1, _VALUES // (width * max(len(self.factors), 10 * width)))):
            yield genes, self.study.counts(self.study.compared, genes.cpu()).T.to(genes.device)

    def _evidence(self, genes: Tensor, counts: Tensor, contrast: Contrast | None) -> tuple[Evidence, GeneFit]:
        decoded = self.module.generative(genes, **self.module.inference(self.codes))
        return self.module.evidence(counts, genes, self.codes, decoded, contrast)

    def _answer(self, index: int, effect: int, baseline: int | None) -> Answer:
        """Test the types with all treated samples responding alike, and again with each one's own strength.

        A `yes` must pass both. Strengths fitted to no response would invent one, and a type whose proportion happens
        to follow the strengths of another's response would be named without them.
        """
        module, types = self.module, [[k] for k in range(self.module.response.shape[2] - 1)]
        contrast = due_to_chance(self.codes.contrast(effect, baseline), self.factors)
        n_main = module.n_effects // max(len(self.study.metadata.coding.modifiers), 1)
        start = effect % n_main if effect >= n_main else baseline  # An interaction adds to its main effect.
        contrast = contrast._replace(baseline=None if start is None else module.response[:, start].clone())
        to_types = nn.functional.normalize(
            nn.functional.one_hot(module.type_of_state) * module.usual[:, None], p=1, dim=0
        )
        covariance = to_types.T @ module.level_covariance @ to_types

        def conclude(evidence: Evidence, log_e: Tensor) -> tuple[Posterior, Tensor]:
            yes = nn.functional.pad(significant(log_e), (0, 1))
            found = posterior(with_doubt(evidence, shifts), self.informative, yes, covariance.diag())
            module.responded[index], module.response[self.genes, index] = yes, found.mean.to(module.device)
            return found, yes[:-1]

        evidence, change = self._all_evidence(contrast)
        tested = [evidence[self.informative]]
        log_e, silence = both_ways(tested[0], types)
        log_e, shifts = self._retest(tested[0], log_e, covariance)
        # A type that was explained away takes the shift that did so. For the others it stays a doubt.
        is_silent = ~nn.functional.pad(significant(log_e), (0, 1)).to(shifts.device)
        errors = Errors(torch.zeros_like(shifts), shifts * is_silent)
        evidence = corrected(evidence, errors)
        found, yes = conclude(evidence, log_e)
        if yes.any():
            contrast = contrast._replace(strength=self._strengths(index, contrast))
            evidence, change = self._all_evidence(contrast)
            evidence = corrected(evidence, errors)
            evidence = corrected(evidence, fit_errors(evidence[self.informative], covariance))
            tested.append(evidence[self.informative])
            log_e, silence = torch.stack([log_e, silence]).minimum(both_ways(tested[1], types))
            found, yes = conclude(evidence, log_e)
        if baseline is None:
            explained = (evidence.fractions * module.response[self.genes, index].exp()).sum(1).log()
            module.unassigned[self.genes, effect] = change - evidence.fractions @ errors.shift - explained
        ruled_out = significant(silence) & ~yes
        groups = self._groups(tested, yes, ruled_out)
        return Answer(found, log_e, ruled_out, groups, contrast)

    def _retest(self, evidence: Evidence, log_e: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
        """Test each type that passed again, under the errors of the proportions that could explain it away.

        Returns the lower log e-values, and the shift that each of those types has if it is silent.
        """
        log_e, shift = log_e.clone(), covariance.new_zeros(len(covariance))
        usual = self.module.by_type(self.module.usual)
        for k in significant(log_e).nonzero()[:, 0].tolist():
            errors = fit_errors(evidence, covariance, silent=k)
            for moved in (corrected(evidence, errors), rarest(evidence, k, usual, covariance, LEVEL / len(log_e))):
                log_e[k] = log_e[k].minimum(next(hypotheses(moved, [[k]])).log_e())
            shift += errors.shift
        return log_e, shift

    def _all_evidence(self, contrast: Contrast) -> tuple[Evidence, Tensor]:
        """Return every gene's evidence, and its change in the bulk."""
        parts, fits = zip(*(self._evidence(genes, counts, contrast) for genes, counts in self._blocks()), strict=True)
        evidence, n_changed = Evidence.join(list(parts)), len(self.codes.units[contrast.column != 0].unique())
        return discount_slopes(centre(evidence, self.informative), n_changed), torch.cat([fit.change for fit in fits])

    def _strengths(self, index: int, contrast: Contrast) -> Tensor:
        """Score the samples along the response, and keep each score between none and twice its group's mean."""
        genes, rows, column = genes_to_fit(self.module, [index]), self.study.compared, contrast.column
        terms = response_terms(self.module, [index], by_type=False)
        fit = fit_samples(self.module, self.study.counts(rows, genes), genes, terms, self.codes.measured)
        _, slope, residuals = calibration(fit.strength[:, :1].to(column.device), contrast)
        strength = column + residuals[:, 0] / slope
        spread = (strength - column)[column != 0].square().mean()
        reliability = (1 - (fit.strength_sd[:, 0].to(column.device) / slope).square() / spread).clamp(min=0)
        strength = torch.lerp(column, strength, reliability).clamp((2 * column).clamp(max=0), (2 * column).clamp(min=0))
        return strength * (column @ column) / (strength @ column)

    def _groups(self, evidences: list[Evidence], yes: Tensor, ruled_out: Tensor) -> list[list[int]]:
        """Find the smallest clusters of undetermined types that cannot all be silent."""
        profiles = self.module.by_type(self.module.reference[self.genes[self.informative]].exp()).log1p()
        sets = similar_sets(profiles, (~yes & ~ruled_out).nonzero()[:, 0].tolist())
        groups: list[list[int]] = []
        if sets:
            log_e = torch.tensor([[h.log_e() for h in hypotheses(evidence, sets)] for evidence in evidences]).amin(0)
            for members, p in zip(sets, p_values(log_e, len(yes)), strict=True):
                if p < LEVEL and not any(set(group) <= set(members) for group in groups):
                    groups.append(members)
        return groups

    def _standardise_loadings(self) -> None:
        """Rescale the loadings for codes of unit variance, the strongest factor first.

        A factor that is mostly one subject's would show that person's expression, so it is not kept. Nor is a
        covariate that singles out two samples, which may be one person's.
        """
        axes, subjects = principal_axes(self.factors), self.codes.subjects

        def scales(codes: Tensor, fewest: int) -> Tensor:
            squares = codes.square()
            by_subject = torch.zeros_like(squares).index_add(0, subjects, squares)
            return squares.mean(0).sqrt() * (by_subject.amax(0) < squares.sum(0) / fewest)

        kept = scales(self.factors @ axes, 2)
        rotation = (axes * kept)[:, (kept == 0).int().argsort(stable=True)]
        self.module.n_factors.copy_(kept.count_nonzero())
        self.module.loadings[:] = self.module.loadings @ torch.block_diag(
            rotation, scales(self.codes.covariates, 3).diag()
        )

    def _describe_levels(self) -> None:
        """Find how much RNA the unknown profile holds, and the error of log proportions that all samples share."""
        module, informative = self.module, self.genes[self.informative]
        totals = (module.reference + module.correction)[informative].exp().sum(0)
        module.unknown_size.copy_(totals[-1] / module.reference[informative, :-1].exp().sum(0).mean())
        latent, markers = module.inference(self.codes), module.markers.nonzero()[:, 0]
        usual = torch.cat([latent["known"], latent["unknown"]], 1).softmax(1).mean(0)
        module.usual[:], module.unknown_floor = usual, latent["unknown"].min().exp()
        fractions = nn.functional.normalize((module.reference + module.correction)[markers].exp() * usual, p=1)
        platform = module.log_scale["platform"].exp()
        variance = platform**2 * module.platform_scale[markers]
        variance = variance + (fractions[:, :-1].square() * module.reference_variance[markers]).sum(1)
        identity = torch.eye(len(usual), device=usual.device)
        covariance = torch.linalg.inv((fractions / variance[:, None]).T @ fractions + identity / BROAD**2)
        information = torch.linalg.inv(covariance + SYSTEMATIC * platform**2 * identity)
        counts, cells = measured_cells(latent["known"], module.to_cells, self.codes.measured)
        measured = (counts.sum(1) @ cells).diag() - (cells * counts.sum(1, keepdim=True)).T @ cells
        within = nn.functional.normalize((module.to_cells > 0) * usual[:-1, None], p=1, dim=0)
        information[:-1, :-1] += within @ measured @ within.T
        module.level_covariance[:] = torch.linalg.inv(information.double()).float()


def calibration(scores: Tensor, contrast: Contrast) -> tuple[Tensor, Tensor, Tensor]:
    """Regress `scores` (samples by any) on the design, and return an offset, the slope and the residuals.

    Less the offset and over the slope, the scores average 0 in the contrast's baseline and 1 in its own samples.
    """
    matrix = torch.column_stack([torch.ones_like(contrast.column), contrast.column, contrast.others])
    coefficients, changed = torch.linalg.pinv(matrix) @ scores, contrast.column != 0
    offset = (matrix @ coefficients - contrast.column[:, None] * coefficients[1])[changed].mean(0)
    return offset, coefficients[1], scores - matrix @ coefficients
