"""Downloads, from a server of our own on loopback."""

from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

import unbraid as ub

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
        self.wfile.write(content[: self.server.cut])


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
        server.asked, server.cut = [], None
        monkeypatch.setattr("unbraid.datasets._public.BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("UNBRAID_DATA", str(tmp_path / "data"))
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_file_is_downloaded_once_and_gets_the_usual_columns(server, tmp_path):
    first, second = ub.datasets.kang(), ub.datasets.kang(tmp_path / "data")
    assert server.asked == [KANG]
    assert first.obs[["donor", "condition"]].to_numpy().tolist() == [["p1", "ctrl"], ["p1", "stim"], ["p2", "stim"]]
    np.testing.assert_array_equal(second.X, np.eye(3))


def test_the_heart_atlas_loses_its_doublets(server):
    assert ub.datasets.heart_atlas().obs["sex"].to_dict() == {"a": "Male", "c": "Female"}


def test_a_download_that_breaks_off_leaves_nothing_and_can_be_repeated(server, tmp_path):
    server.cut = 1000
    with pytest.raises(ub.InputError, match="Could not download"):
        ub.datasets.kang()
    assert not list((tmp_path / "data").iterdir())
    server.cut = None
    assert ub.datasets.kang().n_obs == 3


@pytest.mark.parametrize(
    ("files", "message"), [({}, "404.*save it yourself as"), ({KANG: b"<html>Sign in</html>"}, "Delete .*kang_2018")]
)
def test_a_moved_or_wrong_file_gets_a_remedy(server, files, message):
    server.files = files
    with pytest.raises(ub.InputError, match=message):
        ub.datasets.kang()
