"""The example pipelines, through a real server."""

import io

import pytest
from PIL import Image

from tests.serving import ROOT, serving

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(300)]

EXAMPLES = ROOT / "examples/pipelines"


def test_features_then_a_forest_and_photos_before_an_accelerator(tmp_path):
    pytest.importorskip("sklearn", reason="needs the sklearn extra")
    Image.new("RGB", (64, 48), "blue").save(photo := io.BytesIO(), "JPEG")
    with serving(tmp_path, EXAMPLES / "score.py", EXAMPLES / "photos.py") as server:
        assert 0 <= server.post("/churn", json=7).json() <= 1
        assert server.post("/churn", json=-1).status_code == 400
        assert server.post("/colour", content=photo.getvalue()).json() == "blue"
        assert "stage 'prepare': the file is not an image" in server.post("/colour", content=b"text").text


def test_embed_search_and_rerank(tmp_path):
    pytest.importorskip("transformers", reason="needs the hf extra")
    with serving(tmp_path, EXAMPLES / "search.toml") as server:
        reply = server.post("/search?k=1", json="How do I get my money back?")
        assert reply.json() == ["Refunds reach your card within five days."]
