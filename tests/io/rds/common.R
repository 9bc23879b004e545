# The made-up study that the other scripts save in many forms. The tests compute the same counts from this formula.
suppressMessages(library(Matrix))
set.seed(0)
counts <- outer(1:40, 1:24, function(gene, cell) (gene * cell) %% 7 * ((gene + cell) %% 3) * (1 + gene %% 5) + (gene == cell))
dimnames(counts) <- list(paste0("G", 1:40), paste0("s", 1:24))
sparse <- as(counts, "CsparseMatrix")
meta <- data.frame(
  cell_type = factor(rep(c("T", "B", "NK"), 8)),
  donor = rep(c("Zoë", "Al"), each = 12),
  age = rep(c(31L, NA), each = 12),
  row.names = colnames(counts)
)
symbols <- paste0("symbol", 1:40)
