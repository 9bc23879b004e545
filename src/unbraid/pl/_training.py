"""Training curves of either model."""

from collections.abc import Mapping

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from unbraid._runtime._checks import InputError, examples
from unbraid.pl._common import literal_names, new_axes


@literal_names
def training(history: Mapping[str, pd.DataFrame] | None, term: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw one term of `model.history` by epoch, for each set of rows that it was measured on.

    By default the term is the whole loss. For BuDDI's mixture, `train` is the markers and `validation` other genes.
    For its autoencoder, both are pseudobulks.

    Parameters
    ----------
    history
        A trained model's `history`.
    term
        A name in it, without its ending `_train` or `_validation`.
    ax
        Where to draw.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = ub.pl.training(strastive.history)
    """
    if not history:
        raise InputError("There is no training history. Call `model.train()` first.")
    history = dict(history)
    if "validation_loss" in history:  # scvi-tools' name for it.
        history.setdefault("loss_validation", history.pop("validation_loss"))
    terms = list(dict.fromkeys(name.rpartition("_")[0] for name in history))
    term = term or ("objective" if "objective" in terms else "loss")
    if term not in terms:
        raise InputError(f"The history has no term {term!r}, only {examples(terms, 30)}.")
    ax = ax or new_axes(4, 3)
    for rows, color in (("train", "C0"), ("validation", "C1"), ("bulk", "C2")):
        if (values := history.get(f"{term}_{rows}")) is not None:
            ax.plot(values.index + 1, values.iloc[:, 0].astype(float), color=color, label=rows)
    ax.set(xlabel="epoch", ylabel=term)
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    ax.legend(frameon=False)
    return ax
