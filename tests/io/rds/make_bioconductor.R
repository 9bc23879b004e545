# Run in this folder. Needs Debian's r-bioc-deseq2, r-bioc-edger, r-bioc-hdf5array, r-bioc-scuttle and r-bioc-tximport.
source("common.R")
suppressMessages({library(DESeq2); library(edgeR); library(HDF5Array); library(scuttle); library(tximport)})
keep <- function(object, name) saveRDS(object, paste0(name, ".rds"), compress = "xz")
genes <- data.frame(symbol = symbols, row.names = rownames(counts))
tpm <- t(t(counts) / colSums(counts)) * 1e6

cells <- SingleCellExperiment(list(counts = sparse), colData = meta, rowData = genes)
cells <- logNormCounts(cells)
cells$qc <- perCellQCMetrics(cells)
cells$donor <- Rle(cells$donor)
altExp(cells, "ADT") <- SummarizedExperiment(list(counts = counts[1:2, ]))
keep(cells, "sce_workflow")
counts(cells) <- writeHDF5Array(counts, with.dimnames = TRUE)
keep(cells, "sce_on_disk")

ranges <- GRanges("chr1", IRanges(1:40 * 100, width = 50, names = rownames(counts)), symbol = symbols)
experiment <- SummarizedExperiment(list(tpm_unstrand = tpm, unstranded = counts), rowRanges = ranges, colData = meta)
keep(experiment, "ranged")
# Until 2019 the assays were kept in a reference class.
experiment@assays <- new("ShallowSimpleListAssays", data = assays(experiment, withDimnames = FALSE))
keep(experiment, "ranged_2018")

study <- DESeqDataSetFromMatrix(counts, meta, ~cell_type, rowData = genes)
study <- DESeq(study, sfType = "poscounts", fitType = "mean", minReplicatesForReplace = Inf, quiet = TRUE)
keep(study, "deseq")
keep(normTransform(study), "deseq_transformed")
keep(results(study), "deseq_results")

design <- model.matrix(~cell_type, meta)
study <- estimateDisp(calcNormFactors(DGEList(counts, samples = meta, genes = genes)), design)
keep(study, "dgelist")
keep(voom(study, design), "voom")

set <- ExpressionSet(counts, AnnotatedDataFrame(meta), AnnotatedDataFrame(genes))
keep(set, "eset")
keep(list(GSE1_series_matrix.txt.gz = set), "eset_from_geo")
save(set, file = "eset.RData")

files <- setNames(file.path(tempdir(), colnames(counts)), colnames(counts))
for (sample in names(files)) {
  table <- data.frame(Name = rownames(counts), Length = 900, EffectiveLength = 700, TPM = tpm[, sample], NumReads = counts[, sample])
  write.table(table, files[sample], sep = "\t", row.names = FALSE, quote = FALSE)
}
keep(tximport(files, "salmon", tx2gene = data.frame(rownames(counts), rownames(counts)), dropInfReps = TRUE), "tximport")
