"""StrastiveVI: isolate what a target covariate changes in single cells."""

from unbraid.strastive._evaluation import Evaluation
from unbraid.strastive._model import StrastiveVI

__all__ = ["Evaluation", "StrastiveVI"]
