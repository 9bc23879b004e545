"""Downloads, from a server of our own on loopback, of made-up files in the layouts of the real ones."""

import gzip
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

import unbraid as ub
from unbraid.datasets._download import HOSTS

KANG, HEART = "/pertpy/kang_2018.h5ad", "/scvi-tools/hca_subsampled_20k.h5ad"


class Files(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        if self.path not in self.server.files:
            return self.send_error(404)
        content = self.server.files[self.path]
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: 1000 if len(self.server.asked) <= self.server.n_broken else None])


@pytest.fixture
def server(tmp_path, monkeypatch):
    obs = {
        "cell_type": ["B", "doublets", "NK"],
        **dict.fromkeys(["replicate", "donor"], ("p1", "p1", "p2")),
        "label": ["ctrl", "stim", "stim"],
        "gender": ["Male", "Male", "Female"],
    }
    AnnData(np.eye(3), pd.DataFrame(obs, list("abc"))).write_h5ad(tmp_path / "served.h5ad")
    with HTTPServer(("127.0.0.1", 0), Files) as server:
        server.files = dict.fromkeys([KANG, HEART], (tmp_path / "served.h5ad").read_bytes())
        server.asked, server.n_broken = [], 0
        monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda _: None))
        for host in HOSTS:
            monkeypatch.setitem(HOSTS, host, f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("UNBRAID_DATA", str(tmp_path / "data"))
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_file_is_downloaded_once_and_gets_the_usual_columns(server, tmp_path):
    first, second = ub.datasets.kang(), ub.datasets.kang(tmp_path / "data")
    assert server.asked == [KANG]
    assert first.obs[["donor", "condition"]].to_numpy().tolist() == [["p1", "ctrl"], ["p1", "stim"], ["p2", "stim"]]
    assert not {"label", "replicate"} & set(second.obs)
    np.testing.assert_array_equal(second.X, np.eye(3))


def test_the_heart_atlas_loses_its_doublets(server):
    assert ub.datasets.heart_atlas().obs["sex"].to_dict() == {"a": "Male", "c": "Female"}


def test_a_download_that_breaks_off_is_tried_again_and_leaves_nothing(server, tmp_path):
    server.n_broken = 7  # All four attempts of the first call, and three of the second.
    with pytest.raises(ub.InputError, match="Could not download"):
        ub.datasets.kang()
    assert not list((tmp_path / "data").iterdir())
    assert ub.datasets.kang().n_obs == 3


@pytest.mark.parametrize(
    ("files", "message"), [({}, "404.*save it yourself as"), ({KANG: b"<html>Sign in</html>"}, "Delete .*kang_2018")]
)
def test_a_moved_or_wrong_file_gets_a_remedy(server, files, message):
    server.files = files
    with pytest.raises(ub.InputError, match=message):
        ub.datasets.kang()


@pytest.fixture
def serve(server, tmp_path):
    def add(address, content):
        if isinstance(content, AnnData):
            content.write_h5ad(tmp_path / "served.h5ad")
            data = (tmp_path / "served.h5ad").read_bytes()
        else:
            data = content.replace("|", "\t").encode()
        server.files[address] = gzip.compress(data) if address.endswith(".gz") else data

    return add


def serve_series(serve, folder, name, table, titles, *characteristics):
    accessions = '"GSM1"|"GSM2"'
    lines = [f"!Sample_title|{titles}", f"!Sample_geo_accession|{accessions}"]
    lines += [f"!Sample_characteristics_ch1|{line}" for line in characteristics]
    lines += ["!series_matrix_table_begin", f'"ID_REF"|{accessions}', "!series_matrix_table_end"]
    serve(f"/series/{folder}/matrix/{name.split('_')[0]}_series_matrix.txt.gz", "\n".join(lines))
    serve(f"/series/{folder}/suppl/{name}", table)


def test_arunachalam_gets_symbols(serve):
    table = "ENSEMBLID|S2|S1\nENSG00000170458|1|2\nENSG90000000000|3|4\n"
    state = '"disease state: Healthy"|"disease state: COVID-19"'
    serve_series(serve, "GSE152nnn/GSE152418", "GSE152418_p20047_Study1_RawCounts.txt.gz", table, '"S1"|"S2"', state)
    bulk = ub.datasets.arunachalam()
    assert bulk.to_df().to_dict("list") == {"CD14": [1, 2], "ENSG90000000000": [3, 4]}
    assert bulk.obs["disease_state"].to_dict() == {"S2": "COVID-19", "S1": "Healthy"}


def test_fadista_keeps_the_donors_with_hba1c(serve):
    name = "GSE50244_Genes_counts_TMM_NormLength_atLeastMAF5_expressed.txt.gz"
    table = "id|1|3\nA|1.125|2\nIGF2+INS-IGF2+INS|3.375|4\n"
    facts = "hba1c: 6.2|hba1c: NA", "age: 60|age: 50", "bmi: 24.7|bmi: 23", "gender: Male|gender: Female"
    serve_series(serve, "GSE50nnn/GSE50244", name, table, "islets, ID1|islets, ID3", *facts)
    bulk = ub.datasets.fadista()
    assert (bulk.X.tolist(), bulk.uns["unit"]) == ([[250_000, 750_000]], "tpm")
    assert bulk.var_names.tolist() == ["A", "INS"]
    assert bulk.obs.to_dict("index") == {
        "Sub1": {"hba1c": 6.2, "age": 60, "bmi": 24.7, "sex": "male", "condition": "T2D"}
    }


def test_linsley_pairs_the_visits(serve):
    name, table = "GSE60424_GEOSubmit_FC1to11_normalized_counts.txt.gz", "genenames|lib1|lib2\nA|1|2\nB|3|4\n"
    facts = "diseasestatus: MS pretreatment|diseasestatus: Sepsis", "age: 52|age: 30", "donorid: 31|donorid: 7"
    serve_series(serve, "GSE60nnn/GSE60424", name, table, "lib1|lib2", *facts, "cellcount: --|cellcount: 2500")
    obs = ub.datasets.linsley().obs
    assert obs["subject"].tolist() == ["MS_age52", "D7"]
    np.testing.assert_array_equal(obs["cellcount"], [np.nan, 2500])


def test_baron_has_four_donors(serve):
    for number, sample in enumerate(["GSM2230757", "GSM2230758", "GSM2230759", "GSM2230760"], 1):
        table = f",barcode,assigned_cluster,INS,GCG\nhuman{number}_lib1.final_cell_0001,GATG-GG,beta,{number},0\n"
        serve(f"/samples/GSM2230nnn/{sample}/suppl/{sample}_human{number}_umifm_counts.csv.gz", table)
    cells = ub.datasets.baron()
    assert cells.to_df()["INS"].set_axis(cells.obs["donor"]).to_dict() == {f"human{n}": n for n in range(1, 5)}


def test_segerstolpe_takes_the_counts_and_not_the_rpkm(serve):
    headings = "|".join(f"Characteristics [{name}]" for name in ("individual", "disease", "sex", "inferred cell type"))
    rows = "c2|D1|type II diabetes mellitus|male|beta cell\nc1|H1|normal|male|not applicable\n"
    rows += "c3|H1|normal|male|unclassified endocrine cell\n"
    serve("/E-MTAB-5061/E-MTAB-5061.sdrf.txt", f"Source Name|{headings}\n{rows}")
    table = "#samples|c1|c2|c3\nINS|NM_1|0.5|9.5|2.5|1|20|7\nINS|NM_2|0|1.5|0|0|3|0\n"
    table += "ERCC1|NM_3|0|0.5|0|0|1|0\nERCC_1.8:mix1|x|1|1|1|5|5|5\n"
    serve("/E-MTAB-5061/pancreas_refseq_rpkms_counts_3514sc.txt", table)
    cells = ub.datasets.segerstolpe()
    assert cells.to_df().to_dict("index") == {"c2": {"INS": 23, "ERCC1": 1}}
    assert cells.obs.loc["c2", ["cell_type", "condition"]].tolist() == ["beta", "T2D"]


def test_pbmc3k_joins_raw_counts_to_labels(serve):
    serve("/scanpy/pbmc3k_raw.h5ad", AnnData(np.eye(3), pd.DataFrame(index=list("abc"))))
    serve("/scanpy/pbmc3k.h5ad", AnnData(np.full((1, 2), -0.5), pd.DataFrame({"louvain": ["B cells"]}, ["b"])))
    cells = ub.datasets.pbmc3k()
    assert (cells.X.tolist(), cells.obs["cell_type"].tolist()) == ([[0, 1, 0]], ["B cells"])


def test_tabula_muris_senis_keeps_the_liver(serve):
    obs = {
        "cell_ontology_class": "T",
        "mouse.id": "3_9_M",
        "age": ["3m", "18m"],
        "sex": "male",
        "tissue": ["Lung", "Liver"],
    }
    address = "/samples/GSM4505nnn/GSM4505405/suppl/GSM4505405_tabula-muris-senis-facs-official-raw-obj.h5ad.gz"
    serve(address, AnnData(np.eye(2), pd.DataFrame(obs, ["a", "b"])))
    assert ub.datasets.tabula_muris_senis().obs["age"].to_dict() == {"b": 18}


def test_merfish_counts_are_recovered(serve):
    counts, obs = np.array([[1, 0, 7], [2, 1, 0]]), {"celltype": "OPC", "mouse_id": "YC1", "age": 3.0, "region": "VEN"}
    scaled = AnnData(counts / [[812.3], [2110.9]], pd.DataFrame(obs, ["a", "b"]), obsm={"spatial": np.eye(2)})
    serve("/sunericd/SpatialAgingClock/HEAD/data/small_data.h5ad", scaled)
    assert ub.datasets.sun_merfish().X.toarray().tolist() == counts.tolist()


def test_hallmark(serve):
    serve("/2022.1.Mm/mh.all.v2022.1.Mm.symbols.gmt", "HALLMARK_HYPOXIA|link|Pgk1|Pdk1\n")
    assert ub.datasets.hallmark("mouse") == {"HALLMARK_HYPOXIA": ["Pgk1", "Pdk1"]}
