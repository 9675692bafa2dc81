import sys

import pytest

from tests.gateway.sidecar.rig import predict, sidecar
from tests.serving import ROOT, Server, free_port, serving, write

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(300)]
pytest.importorskip("sklearn")

SETOSA, VIRGINICA = [5.1, 3.5, 1.4, 0.2], [6.7, 3.0, 5.2, 2.3]
UVICORN = [sys.executable, "-m", "uvicorn", "--app-dir"]


def test_the_sidecar_example(tmp_path):
    port, folder = free_port(), ROOT / "examples/sidecar"
    arguments = ["--upstream", f"http://127.0.0.1:{port}", "--batch-route", "/predict,rows,species"]
    with sidecar(tmp_path, *arguments, "--", *UVICORN, folder, "model_server:app", "--port", port) as front:
        assert front.post("/predict", json={"rows": [SETOSA]}).json() == {"species": ["setosa"]}
        config = (folder / "carpool.toml").read_text().replace("9000", str(port))
        with serving(tmp_path, write(tmp_path, "carpool.toml", config)) as server:
            assert predict(server, [VIRGINICA], "iris").json() == {"predictions": ["virginica"]}


def test_the_batched_example(tmp_path):
    with Server([*UVICORN, ROOT / "examples", "batched_fastapi:app", "--port", "0"], tmp_path) as server:
        server.wait_ready()
        futures = [server.later(server.post, "/species", json=row) for row in [SETOSA, [1.0], VIRGINICA] * 4]
        replies = [future.result() for future in futures]
        assert [reply.status_code for reply in replies] == [200, 400, 200] * 4
        assert [reply.json() for reply in replies if reply.is_success] == ["setosa", "virginica"] * 4
