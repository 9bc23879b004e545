"""Run the refinement on a study, write it into the mixture decoder, and gather the tables."""

import warnings
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from tqdm.auto import tqdm

from unbraid._core._checks import InputError, examples
from unbraid.buddi import _tables
from unbraid.buddi._bulk import compare_bulk
from unbraid.buddi._cohort import Cohort, Noise, strongest, tensor
from unbraid.buddi._decoders import MixtureDecoder
from unbraid.buddi._design import Design
from unbraid.buddi._gene_fit import GeneFit
from unbraid.buddi._hidden import Hidden, find_hidden
from unbraid.buddi._refine import TURNS, Answer, Reference, Solution, solve_genes, solve_shares
from unbraid.buddi._shares import uncorrected
from unbraid.buddi._study import Study
from unbraid.pp import _keys
from unbraid.pp._genes import find_markers, usable_genes
from unbraid.pp._units import per_million

_MIN_MARKERS = 10
_GENES_FOR_HIDDEN = 6000
_NO_READS = -30.0


@dataclass(frozen=True)
class Problem:
    """A study in the terms of the refinement."""

    everything: Cohort
    """Every bulk gene, in the compared samples."""
    modelled: Tensor
    """Flags the genes that have reads and that the reference measured."""
    reference: Reference
    measured: Tensor

    @property
    def cohort(self) -> Cohort:
        """The modelled genes."""
        return self.everything.genes(self.modelled)


def pose(study: Study) -> Problem:
    """Choose the genes and markers of a study."""
    vocabulary, profiles = study.vocabulary, study.profiles
    cpm = per_million(study.expression[study.is_bulk][study.compared]).T
    modelled = (vocabulary.genes["measured"] & vocabulary.genes["has_reads"]).to_numpy()
    usable = usable_genes(study.var, profiles) & modelled & (cpm.mean(axis=1) > max(1, 2 * vocabulary.pseudocount))
    markers = find_markers(profiles, usable)
    if markers.sum() < max(_MIN_MARKERS, 2 * len(vocabulary.cell_types)):
        raise InputError(
            f"Only {markers.sum()} genes are well expressed in both the bulk and the reference, too few to tell "
            f"{len(vocabulary.cell_types)} cell types apart. Check that both hold all their genes and reads."
        )
    flags = [torch.from_numpy(flag[modelled]) for flag in (markers, usable, study.var["technical"].to_numpy())]
    return Problem(
        Cohort(tensor(cpm), vocabulary.pseudocount, study.design),
        torch.tensor(modelled),
        Reference(
            tensor(profiles.cpm[modelled]), tensor(profiles.variance[modelled]), tensor(vocabulary.cell_sizes), *flags
        ),
        tensor(study.proportions[study.is_bulk][study.compared]),
    )


@dataclass(frozen=True)
class Estimate:
    """A solved problem."""

    problem: Problem
    solution: Solution
    fit: GeneFit
    """Holds the posterior mean responses."""
    answers: list[Answer]

    @classmethod
    def solve(cls, problem: Problem, guess: Tensor, label: str | None) -> "Estimate":
        """Refine the predictor's `guess` at the shares of RNA, and then every gene. `label` names a progress bar."""
        cohort = problem.cohort
        effects = range(cohort.effects.shape[1])
        # Half of the start is even, so that a type that the predictor missed can still grow.
        start = (guess + 1 / guess.shape[1]) / 2
        with tqdm(total=TURNS + 1 + len(effects), desc=label, disable=label is None) as bar:
            solution = solve_shares(cohort, problem.reference, start, problem.measured, bar.update)
            fit, answers = solve_genes(cohort, solution, effects, bar.update)
        if answers:
            fit = replace(fit, response=torch.stack([answer.posterior.mean for answer in answers], 1))
        return cls(problem, solution, fit, answers)

    def residuals(self) -> Tensor:
        """Return what the shares, the responses and the covariates leave, genes by samples: the slack's part."""
        cohort = self.problem.cohort
        left = cohort.log - (self.fit.expected(self.solution.shares, cohort.effects) + cohort.pseudocount).log()
        solve = Noise(cohort.design, self.solution.weights).coefficients()
        return left - left @ solve.T @ tensor(cohort.design.matrix).T

    def hidden(self, classes: np.ndarray) -> list[Hidden]:
        """Search the well-expressed genes for hidden groups within the samples' `classes`."""
        cohort = self.problem.cohort
        genes = strongest(cohort.cpm.mean(1), _GENES_FOR_HIDDEN)
        return find_hidden(self.residuals()[genes].numpy(), classes, cohort.design.units)

    def adjusted_for(self, hidden: list[Hidden], label: str | None) -> "Estimate":
        """Solve again with the hidden groups as covariates."""
        everything, design = self.problem.everything, self.problem.everything.design
        for finding in hidden:
            design = design.adjusted_if_possible(finding.members[:, None].astype(float))
        guess = torch.nn.functional.normalize(self.solution.shares[:, : len(self.problem.reference.sizes)], p=1)
        return Estimate.solve(replace(self.problem, everything=replace(everything, design=design)), guess, label)

    @torch.no_grad()
    def write(self, decoder: MixtureDecoder, codes: Tensor) -> None:
        """Put the fit in the decoder. `codes` are the samples' offset codes, already orthogonal to the design."""
        cohort, fit, shares = self.problem.cohort, self.fit, self.solution.shares
        modelled, n_types = self.problem.modelled, shares.shape[1]
        decoder.platform.fill_(_NO_READS)[modelled] = fit.platform
        decoder.log_profile[modelled, :n_types] = fit.reference.log() + fit.correction
        decoder.response.zero_()[modelled, :, :n_types] = fit.response
        residuals = self.residuals()
        ridge = codes.T @ codes + (1e-3 * codes.square().sum() / codes.shape[1] + 1e-6) * torch.eye(codes.shape[1])
        decoder.loadings.zero_()[modelled] = torch.linalg.solve(ridge, codes.T @ residuals.T).T

        markers = modelled.nonzero()[self.solution.markers, 0]
        own, part = (
            uncorrected(fit.genes(self.solution.markers), len(self.problem.reference.sizes)),
            cohort.genes(self.solution.markers),
        )
        expected = own.expected(shares, cohort.effects)
        rescale = part.cpm.mean(1, keepdim=True) / expected.mean(1, keepdim=True)
        variance = (part.log - (expected * rescale + cohort.pseudocount).log()).square().mean(1)
        n_samples = len(shares)
        # A few samples fit their own platform term, and so understate the noise.
        floor = 0.02 / n_samples + 0.2 * cohort.pseudocount / part.log.mean(1).exp()
        decoder.markers.zero_()[markers] = True
        decoder.marker_profile.zero_()[markers, :n_types] = own.profile * rescale
        decoder.marker_variance[markers] = (n_samples * variance + 4 * variance.median()) / (n_samples + 4) + floor

    def contrasts(self, study: Study) -> list[tuple[str, Design, int]]:
        """List each contrast's name, design and effect: those of the design, and then the named ones."""
        design, coding = self.problem.everything.design, study.vocabulary.coding
        listed = [(name, design, effect) for effect, name in enumerate(coding.names)]
        for level, baseline in study.contrasts:
            # The baseline level becomes the row of zeros, and the control takes its column.
            effects = design.effects.copy()
            effects[:, coding.levels.index(baseline)] = 1 - design.effects.sum(axis=1)
            listed.append((f"{level} vs {baseline}", replace(design, effects=effects), coding.levels.index(level)))
        return listed

    def tables(self, study: Study) -> dict[str, pd.DataFrame]:
        """Return the `responses`, the `responders` and the `bulk` effects of all contrasts."""
        vocabulary, solution = study.vocabulary, self.solution
        types = [*vocabulary.cell_types, _keys.UNKNOWN][: solution.shares.shape[1]]
        genes = vocabulary.genes.index[self.problem.modelled.numpy()]
        # The unknown is listed for the genes that are mostly its own.
        parts = torch.nn.functional.normalize(self.fit.profile * solution.shares.mean(0), p=1)
        wanted = (parts > 0.5) | (torch.arange(len(types)) < len(vocabulary.cell_types))
        contrasts, answers = self.contrasts(study), list(self.answers)
        for (_, design, effect), (_, baseline) in zip(contrasts[len(answers) :], study.contrasts, strict=True):
            answers.append(self._named_answer(design, effect, vocabulary.coding.levels.index(baseline)))
        responses, responders, bulk, unit = [], [], [], vocabulary.coding.unit
        for (name, design, effect), answer in zip(contrasts, answers, strict=True):
            everything = replace(self.problem.everything, design=design)
            whole = compare_bulk(everything, vocabulary.genes.index, solution.weights, effect, unit).assign(
                contrast=name
            )
            # Each kind of row has its own q, or doubtful calls in a type would ride on the sure ones in the bulk.
            responses.append(_tables.response_table(name, answer.posterior, genes, types, wanted, unit))
            responses.append(whole[~whole["gene"].isin(genes)].assign(cell_type=_keys.UNASSIGNED))
            responders.append(_tables.responder_table(name, answer.verdicts, types))
            bulk.append(whole)
        return {
            "responses": _tables.stack(responses, _tables.RESPONSE_COLUMNS),
            "responders": _tables.stack(responders, _tables.RESPONDER_COLUMNS),
            "bulk": _tables.stack(bulk, _tables.BULK_COLUMNS),
        }

    def _named_answer(self, design: Design, effect: int, baseline: int) -> Answer:
        """Compare two levels, starting from the baseline level's fitted profiles."""
        solution, posterior = self.solution, self.answers[baseline].posterior
        cpm, variance = solution.cpm * posterior.mean.exp(), solution.prior_variance + posterior.variance
        cohort = replace(self.problem.cohort, design=design)
        return solve_genes(cohort, replace(solution, cpm=cpm, prior_variance=variance), [effect])[1][0]


def hidden_table(hidden: list[Hidden], samples: pd.Index, *, adjusted: bool) -> pd.DataFrame:
    """Lay out hidden groups, a row per sample in each, and warn of those that were left alone."""
    rows = []
    for number, finding in enumerate(hidden, 1):
        names = samples[finding.members]
        rows += [(f"hidden_{number}", name, finding.n_genes, finding.variance_share, adjusted) for name in names]
        if not adjusted:
            warnings.warn(
                f"Samples {examples(names, 8)} differ from the others of their condition in {finding.n_genes} genes, "
                "and no column says why. If they are a batch, adjust for it (`--adjust-hidden`, or "
                "`train(adjust_hidden=True)`).",
                stacklevel=2,
            )
    return pd.DataFrame(rows, columns=["group", "sample", "n_genes", "variance_share", "adjusted"])
