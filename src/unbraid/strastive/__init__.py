"""StrastiveVI: isolate what a target covariate changes in single cells."""

from unbraid.strastive._model import StrastiveVI
from unbraid.strastive._module import StrastiveModule
from unbraid.strastive._plan import Objective, StrastivePlan
from unbraid.strastive._query import StrastiveQuery
from unbraid.strastive.data._covariates import Covariate
from unbraid.strastive.evaluation._evaluation import Evaluation
from unbraid.strastive.genes._states import States
from unbraid.strastive.genes._subtypes import Subtypes

__all__ = [
    "Covariate",
    "Evaluation",
    "Objective",
    "States",
    "StrastiveModule",
    "StrastivePlan",
    "StrastiveQuery",
    "StrastiveVI",
    "Subtypes",
]
