# Writes the files beside it. Needs Matrix, SingleCellExperiment and SeuratObject 5.
suppressMessages({library(Matrix)})
counts <- Matrix(c(1,0,2, 0,3,4, 5,0,0, 0,6,7), 3, 4, sparse=TRUE, dimnames=list(c("A","B","C"), paste0("c",1:4)))
meta <- data.frame(cell_type=factor(c("T","B",NA,"T")), donor=c("x","x","y",NA), age=c(1L,1L,NA,2L), kept=c(TRUE,FALSE,NA,TRUE), row.names=colnames(counts))
suppressMessages(library(SingleCellExperiment))
s <- SingleCellExperiment(list(logcounts=log1p(counts), counts=counts), colData=meta, rowData=data.frame(symbol=c("a","b","c")))
saveRDS(s,"sce.rds")
saveRDS(SummarizedExperiment(list(counts=as.matrix(counts)), colData=meta, rowData=data.frame(symbol=c("a","b","c"))),"dense.rds")
saveRDS(counts,"matrix.rds")
suppressMessages(library(SeuratObject))
s <- CreateSeuratObject(counts, meta.data=meta); s[["RNA"]]$data <- log1p(counts); s[["SCT"]] <- CreateAssayObject(counts*2); DefaultAssay(s) <- "SCT"
saveRDS(s,"seurat5.rds")
s <- CreateSeuratObject(list(a=counts[,c(1,3)], b=counts[2:3,c(2,4)]), meta.data=meta); saveRDS(s,"seurat5_split.rds")
options(Seurat.object.assay.version="v3"); saveRDS(CreateSeuratObject(CreateAssayObject(counts), meta.data=meta),"seurat3.rds")
