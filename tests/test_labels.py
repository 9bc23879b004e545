"""Labels that are no cell type, and donors that are no person."""

import pandas as pd
import pytest

from unbraid._stats._labels import no_cell_type, no_person

JUNK = (
    "Low quality|low_quality T|LowQuality|lowQC|Mono/T doublets|T-B_Doublet2|Unknown 1|unknown_3|12: Unknown|NA|#N/A|-|"
    "Unassigned cells|unclassified endocrine cell|not applicable|Debris|Dead cells|MT-high|high mito|to_remove|Mixed 2"
)
TYPES = (
    "T cells|Double negative T|dnT|Double-positive thymocytes|Mixed glia|Damaged tubule|CD16 low monocytes|other T|0|"
    "NK|Nb|Undifferentiated|Mitotic|MT1+ macrophages|CD56 negative NK|Low-density neutrophils|β|星形胶质细胞|NAc MSN"
)


@pytest.mark.parametrize("dtype", [object, "category"])
def test_only_labels_that_are_no_cell_type_are_flagged(dtype):
    labels = pd.Series([*TYPES.split("|"), *JUNK.split("|"), None], dtype=dtype)
    assert labels[~no_cell_type(labels)].tolist() == TYPES.split("|")


def test_only_donors_that_are_no_person_are_flagged():
    people = ["0", "1", "12", "12_1", "HTO1", "HTO2", "Unknown 2", "Amber", "HIV negative 3", "2021/07", "NA12878"]
    labels = pd.Series([*people, "doublet", "Unassigned", "Negative", "Multiplet", "0/1", "HTO1_HTO2", "nan", None])
    assert labels[~no_person(labels)].tolist() == people
