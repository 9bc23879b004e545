# Run in this folder, once with Seurat 4 (Debian's r-cran-seurat) and once with Seurat 5 (conda-forge's r-seurat).
source("common.R")
suppressMessages(library(Seurat))
version <- packageVersion("Seurat")$major
keep <- function(object, name) saveRDS(object, sprintf("seurat%d_%s.rds", version, name), compress = "xz")
fresh <- function(values = sparse, ...) CreateSeuratObject(values, meta.data = meta, ...)

object <- fresh()
object <- NormalizeData(object, verbose = FALSE)
object <- FindVariableFeatures(object, selection.method = "dispersion", nfeatures = 20, verbose = FALSE)
object <- ScaleData(object, verbose = FALSE)
object <- RunPCA(object, npcs = 5, approx = FALSE, verbose = FALSE)
object <- FindNeighbors(object, dims = 1:5, k.param = 5, verbose = FALSE)
object <- FindClusters(object, verbose = FALSE)
object <- RunUMAP(object, dims = 1:5, n.neighbors = 5, return.model = TRUE, verbose = FALSE)
object[["RNA"]] <- AddMetaData(object[["RNA"]], setNames(symbols, rownames(counts)), "symbol")
object@meta.data$scaled <- scale(1:24)
object@meta.data$scores <- data.frame(first = 1:24, second = 24:1)
object@meta.data$clones <- lapply(1:24, seq_len)
object@meta.data$day <- as.Date("2020-02-28") + 0:23
object@meta.data$cluster <- as.character(c(NA, 1:23 %% 2L))
Misc(object, "bytes") <- as.raw(1:3)
Misc(object, "function") <- base::nchar
keep(object, "workflow")

antibodies <- as(matrix(9, 2, 24, dimnames = list(c("anti-CD3", "anti-CD19"), colnames(counts))), "CsparseMatrix")
object <- suppressWarnings(SCTransform(fresh(assay = "originalexp"), assay = "originalexp", verbose = FALSE))
object[["ADT"]] <- CreateAssayObject(antibodies)
keep(object, "sct")
object[["originalexp"]] <- NULL
keep(object, "sct_only")

if (version >= 5) {
  keep(fresh(list(`Gene Expression` = sparse, `Antibody Capture` = antibodies)), "cite_seq")
  keep(NormalizeData(merge(fresh()[, 1:10], fresh()[, 11:24]), verbose = FALSE), "merged")
  keep(SplitObject(fresh(), "donor"), "list")
}
