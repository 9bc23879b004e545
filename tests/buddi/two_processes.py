"""Run by test_scaling.py, in two processes. Each saves its model."""

import anndata

import unbraid as ub

if __name__ == "__main__":
    adata = anndata.read_h5ad("combined.h5ad")
    ub.BuDDI.setup_anndata(adata, "condition", "control", "subject")
    model = ub.BuDDI(adata)
    model.train(accelerator="cpu", devices=2, enable_progress_bar=False)
    model.save(f"model{model.trainer.global_rank}")
