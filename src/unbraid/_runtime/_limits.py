"""The largest inputs, and the refusal of work that cannot fit in memory."""

import os
from pathlib import Path

import psutil

from unbraid._runtime._checks import InputError

MAX_SAMPLES = 20_000
MAX_GENES = 100_000
MAX_CELLS = 20_000_000
MEMORY_VARIABLE = "UNBRAID_MEMORY_GB"

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def memory_limit() -> float:
    """Return the bytes that this process may use: the machine's, or less in a job or a container."""
    if given := os.environ.get(MEMORY_VARIABLE):
        try:
            return float(given) * 1e9
        except ValueError:
            raise InputError(f"{MEMORY_VARIABLE} must be a number of gigabytes, not {given!r}.") from None
    limits = [psutil.virtual_memory().total]
    # psutil does not see Linux's control groups. A limit on any group above this one holds too.
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controller, group = line.split(":", 2)
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            file = _GROUPS / controller / folder / ("memory.limit_in_bytes" if controller else "memory.max")
            if os.access(file, os.R_OK) and (text := file.read_text().strip()).isdecimal():
                limits.append(int(text))
    return min(limits + _address_space_limit())


def _address_space_limit() -> list[int]:
    """Express `ulimit -v`, which Grid Engine sets, as memory in use. Addresses that are only reserved count to it."""
    if not hasattr(psutil, "RLIMIT_AS"):
        return []
    process = psutil.Process()
    limit, _ = process.rlimit(psutil.RLIMIT_AS)
    held = process.memory_info()
    return [] if limit == psutil.RLIM_INFINITY else [limit - held.vms + held.rss]


def require_memory(n_bytes: float, work: str, remedy: str) -> None:
    """Refuse `work` if it needs more than the limit leaves beside what this process already holds."""
    needed, limit = n_bytes + psutil.Process().memory_info().rss, memory_limit()
    if needed > limit:
        raise InputError(
            f"{work} needs about {needed / 1e9:.1f} GB of memory, and there is {limit / 1e9:.1f} GB. {remedy} "
            f"Or use a machine or job with more memory; if this one has more, set {MEMORY_VARIABLE}."
        )


def require_bulk_size(n_samples: int, n_genes: int) -> None:
    """Refuse more samples or genes than one study may have. It needs only the shape, so call it before reading."""
    if n_samples > MAX_SAMPLES:
        raise InputError(
            f"The bulk has {n_samples:,} samples, above the limit of {MAX_SAMPLES:,}. Check that genes are not taken "
            "for samples. Otherwise train on a part, and give the rest to `unbraid predict`."
        )
    if n_genes > MAX_GENES:
        raise InputError(
            f"The bulk has {n_genes:,} genes, above the limit of {MAX_GENES:,}. If they are transcripts, sum them "
            "with a gene table (`--gene-table`, or `pp.rename_genes` in Python)."
        )


def require_bulk_fits(n_samples: int, n_genes: int, n_pseudobulks: int = 0) -> None:
    """Refuse bulk samples that are too many for BuDDI, or for memory."""
    require_bulk_size(n_samples, n_genes)
    require_memory(
        24 * n_genes * (n_samples + n_pseudobulks),
        f"BuDDI on {n_samples:,} samples and {n_genes:,} genes",
        "Leave out genes with hardly any reads, or keep fewer samples.",
    )


def require_cells_fit(n_cells: int, n_genes: int) -> None:
    """Refuse cells that are too many for StrastiveVI, or for memory even if their counts stay on disk."""
    if n_cells > MAX_CELLS:
        raise InputError(
            f"There are {n_cells:,} cells, above the limit of {MAX_CELLS:,}. Keep every donor, and fewer cells of each."
        )
    # Labels, both spaces and predictions for each cell; the baselines' dense matrix of up to 8,000 cells.
    require_memory(
        500 * n_cells + 16 * min(n_cells, 8000) * n_genes,
        f"StrastiveVI on {n_cells:,} cells and {n_genes:,} genes",
        "Keep fewer genes (`--genes`), or every donor and fewer cells of each.",
    )
