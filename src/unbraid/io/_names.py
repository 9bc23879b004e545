"""What programs and people call columns, rows and files."""

import re
from pathlib import PurePosixPath

# Headings are folded: lower case, letters and digits only.
SYMBOL_HEADINGS = frozenset(
    ["symbol", "genesymbol", "genename", "genenames", "hgncsymbol", "mgisymbol", "hugosymbol", "externalgenename"]
)
GENE_HEADINGS = SYMBOL_HEADINGS | frozenset(
    ["gene", "genes", "geneid", "geneids", "id", "idref", "name", "feature", "featureid", "targetid", "ensembl", "ensemblid", "ensemblgeneid", "ensgene", "genestableid", "entrez", "entrezid", "entrezgeneid"]
)
ANNOTATION_HEADINGS = GENE_HEADINGS | frozenset(
    ["chr", "chrom", "chromosome", "chromosomename", "seqnames", "start", "end", "stop", "strand", "startposition", "endposition", "genestart", "geneend", "genechr", "genestrand", "length", "genelength", "exonlength", "effectivelength", "efflength", "width", "gc", "gccontent", "description", "genedescription", "biotype", "genebiotype", "genetype", "transcriptid", "transcriptids", "total", "totals", "grandtotal", "sum", "mean", "average", "basemean", "log2foldchange", "logfc", "lfcse", "pvalue", "padj", "fdr"]
)
SAMPLE_HEADINGS = frozenset(["sample", "samples", "sampleid", "sampleids", "samplename", "samplenames"])

SUMMARY_ROW = re.compile(
    r"__\w+|N_(unmapped|multimapping|noFeature|ambiguous)"
    r"|no_feature|ambiguous|too_low_aQual|not_aligned|alignment_not_unique"  # HTSeq before 0.5.4
    r"|(grand )?totals?( counts| reads)?:?|sum|summe|gesamt|mean|average|library size",
    re.IGNORECASE,
)

_FILE_ENDING = re.compile(
    r"((^|[._-])(sorted|counts?|htseq|featurecounts|quant|abundance|genes|isoforms|results|gene_reads|accepted_hits)"
    r"|[._-]?(Aligned|ReadsPerGene)(\.sortedByCoord)?\.out"
    r"|\.(gz|bam|sam|cram|txt|tsv|csv|tab|sf|gct|xlsx))+$",
    re.IGNORECASE,
)


def sample_of_file(path: str) -> str:
    """Name the sample that a file belongs to: ``a.counts.txt`` and ``a/quant.sf`` are both ``a``."""
    file = PurePosixPath(path.replace("\\", "/"))
    return _FILE_ENDING.sub("", file.name) or file.parent.name or file.name
