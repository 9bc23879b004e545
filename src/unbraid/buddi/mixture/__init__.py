"""The default BuDDI: bulk as a sum over cell types, with intervals and verdicts."""
