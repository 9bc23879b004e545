"""What programs and people call columns, rows and files."""

import re
from pathlib import PurePath, PurePosixPath


def fold(heading: str) -> str:
    """Reduce a heading to its letters and digits, so that ``Gene ID`` meets ``gene_id``."""
    return re.sub(r"[\W_]", "", heading.casefold())


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Headings are folded: lower case, letters and digits only.
SAMPLE_HEADINGS = _words("sample samples sampleid sampleids samplename samplenames")
TYPE_HEADINGS = _words("celltype celltypes type label cluster population")
BARCODE_HEADINGS = _words("barcode barcodes cell cells cellid cellname cellbarcode")
ROW_HEADINGS = _words("id x n no nr row rowid rownames rownumber index unnamed0 rank")
SYMBOL_HEADINGS = _words(
    """symbol symbols genesymbol genesymbols genename genenames featurename geneshortname hgncsymbol mgisymbol
    hugosymbol externalgenename approvedsymbol"""
)
GENE_HEADINGS = SYMBOL_HEADINGS | _words(
    """gene genes geneid geneids id idref name feature featureid targetid ensembl ensemblid ensemblgeneid ensgene
    genestableid entrez entrezid entrezgene entrezgeneid"""
)
TRANSCRIPT_HEADINGS = _words("tx txname txid transcript transcriptid transcriptids transcriptstableid")
CHROMOSOME_HEADINGS = _words("chr chrom chromosome chromosomename seqnames genechr")
# Beside a chromosome these are positions. Otherwise they could be time points.
POSITION_HEADINGS = _words("start end stop")
# Seldom samples, but a germinal centre is "GC" too.
DOUBTFUL_HEADINGS = _words("gc total totals grandtotal sum mean average")
ANNOTATION_HEADINGS = _words(
    """strand startposition endposition genestart geneend genestrand length genelength exonlength effectivelength
    efflength width gccontent description genedescription biotype genebiotype genetype basemean log2foldchange logfc
    lfcse pvalue padj fdr geneversion transcriptversion exonnumber hgncid ncbigeneid unnamed0 rownumber
    startpos endpos len genelen genesize log2fc foldchange"""
).union(GENE_HEADINGS, TRANSCRIPT_HEADINGS, CHROMOSOME_HEADINGS, POSITION_HEADINGS, DOUBTFUL_HEADINGS)

ANNOTATION_ENDING = re.compile(
    r"(length(bp)?|entrez(gene)?(id)?|[pq]val(ue)?|detection|version|position|taxid|gccontent|percentgc|conf(lo|hi))$"
    r"|^(stat|logcpm|aveexpr|copies|coverage|tss|transcriptcount)$"
)

SUMMARY_ROW = re.compile(
    r"__\w+|N_(unmapped|multimapping|noFeature|ambiguous)"
    r"|no_feature|ambiguous|too_low_aQual|not_aligned|alignment_not_unique"  # HTSeq before 0.5.4
    r"|(grand )?totals?( counts| reads)?:?|sum|summe|gesamt|mean|average|library size",
    re.IGNORECASE,
)

_FILE_ENDING = re.compile(
    r"((^|[._-])(sorted|counts?|htseq|featurecounts|quant|abundance|genes|isoforms|results|gene_reads|accepted_hits)"
    r"|[._-]?(Aligned|ReadsPerGene)(\.sortedByCoord)?\.out"
    r"|\.rna_seq\.(augmented_)?star_gene_counts|\.FPKM(-UQ)?"
    r"|\.(gz|xls|bam|sam|cram|txt|tsv|csv|tab|sf|gct|xlsx))+$",
    re.IGNORECASE,
)


def is_r_file(path: PurePath) -> bool:
    """Whether the file's ending is one that R's `saveRDS` or `save` is given."""
    return path.name.lower().removesuffix(".gz").endswith((".rds", ".rdata", ".rda", ".robj"))


def sample_of_file(path: str) -> str:
    """Name the sample that a file belongs to: ``a.counts.txt`` and ``a/quant.sf`` are both ``a``."""
    file = PurePosixPath(path.replace("\\", "/"))
    return _FILE_ENDING.sub("", file.name) or file.parent.name or file.name
