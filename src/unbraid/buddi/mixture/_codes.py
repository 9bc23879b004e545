"""The training samples' proportions. They describe people, so they are never saved with the module."""

import torch
from torch import Tensor, nn

from unbraid.buddi.mixture._constants import MEASURED_CELLS


class Codes(nn.Module):
    """Each training sample's log amounts of RNA: a common level, the design's shifts, and its own departure.

    Parameters
    ----------
    design
        Samples by terms: an intercept, the effects and the covariates.
    controls
        Flags the samples that the reference stands for.
    depth
        Each sample's total reads.
    measured
        Samples by types: measured proportions of cells, or NaN.
    n_states
        The reference's cell types, or their states.
    """

    design: Tensor
    solver: Tensor
    controls: Tensor
    control_solver: Tensor
    depth: Tensor
    measured: Tensor

    def __init__(self, design: Tensor, controls: Tensor, depth: Tensor, measured: Tensor, n_states: int) -> None:
        super().__init__()
        given = {
            "design": design,
            "solver": torch.linalg.pinv(design),
            "controls": controls,
            "control_solver": torch.linalg.pinv(design[controls]),
            "depth": depth,
            "measured": measured,
        }
        for name, value in given.items():
            self.register_buffer(name, value, persistent=False)
        # What a whole group shares has a parameter of its own, or Adam would find it only slowly.
        self.level = nn.Parameter(torch.zeros(n_states))
        self.shifts = nn.Parameter(torch.zeros(design.shape[1] - 1, n_states))
        self.own = nn.Parameter(torch.zeros(len(design), n_states))

    def departures(self) -> Tensor:
        """Return samples by states: each log amount less the level. In the controls the amounts average the level."""
        own = self.own - self.design @ (self.solver @ self.own)
        departures = own + self.design[:, 1:] @ self.shifts
        level = self.level.detach().log_softmax(0)
        usual = (departures[self.controls] + level).softmax(1).mean(0)
        return departures + level - usual.log()

    def among_controls(self, values: Tensor) -> Tensor:
        """Return the controls' rows of `values` (any by samples by any), less what the design explains of them."""
        values = values[:, self.controls]
        return values - self.design[self.controls] @ (self.control_solver @ values)


def measured_cells(log_proportions: Tensor, to_cells: Tensor, measured: Tensor) -> tuple[Tensor, Tensor]:
    """Return the counts of cells that measured proportions stand for, and the model's proportions of the same types.

    `to_cells` is states by types, and turns RNA into cells. The counts are multinomial, and zero if not measured.
    """
    known = ~measured.isnan()
    cells = (log_proportions.exp() @ to_cells) * known
    counts = MEASURED_CELLS * nn.functional.normalize(measured.nan_to_num(), p=1)
    return counts, nn.functional.normalize(cells, p=1)
