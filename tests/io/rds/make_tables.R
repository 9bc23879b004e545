# Run in this folder. Needs Matrix, data.table and tibble.
source("common.R")
saveRDS(counts, "matrix_bzip2.rds", compress = "bzip2")
saveRDS(counts, "matrix_version2.rds", version = 2, compress = FALSE)
saveRDS(counts, "matrix_ascii.rds", ascii = TRUE)
saveRDS(as(sparse, "TsparseMatrix"), "matrix_triplets.rds")
saveRDS(as(sparse, "RsparseMatrix"), "matrix_by_row.rds")
saveRDS(Matrix(counts, sparse = FALSE), "matrix_dge.rds")
saveRDS(unname(counts), "matrix_unnamed.rds")
with_gap <- counts
storage.mode(with_gap) <- "integer"
with_gap["G2", "s3"] <- NA
saveRDS(with_gap, "matrix_gap.rds")
renamed <- counts
rownames(renamed)[2:3] <- c("G1", NA)
saveRDS(renamed, "matrix_renamed.rds")
signature <- counts[, 1:3] / 8
colnames(signature) <- c("T", "B", "NK")
saveRDS(signature, "signature.rds")
saveRDS(as.data.frame(signature), "signature_frame.rds")

saveRDS(as.data.frame(counts), "frame.rds")
saveRDS(tibble::as_tibble(counts, rownames = "gene"), "tibble.rds")
saveRDS(data.table::data.table(Geneid = rownames(counts), Chr = "1", Length = 900L, counts), "data_table.rds")
saveRDS(meta, "sheet.rds")
typed <- data.frame(group = c("Control", rep("control", 23)), batch = factor(1:2))
saveRDS(list(counts = counts, samples = typed), "typed_labels.rds")
saveRDS(c(T = 0.4, B = 1.125), "sizes.rds")

helper <- function(x) x + 1
threshold <- 0.05
save(counts, helper, threshold, .Random.seed, file = "workspace.rda")
save(counts, meta, file = "two_tables.RData")
saveRDS(lm(age ~ cell_type, meta), "regression.rds")
