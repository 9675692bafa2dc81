"""The examples and a model file, through a real server."""

import asyncio
import runpy

import aiohttp
import numpy as np
import pytest

from tests.serving import ROOT, serving

pytest.importorskip("sklearn", reason="needs the sklearn extra")

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(300)]

EXAMPLES = ROOT / "examples"


@pytest.fixture(scope="module")
def fraud():
    return runpy.run_path(str(EXAMPLES / "fraud.py"))


@pytest.fixture(scope="module")
def pipeline(fraud):
    return fraud["Fraud"]().pipeline


@pytest.fixture(scope="module")
def server(tmp_path_factory, pipeline):
    import joblib

    folder = tmp_path_factory.mktemp("examples")
    joblib.dump(pipeline, folder / "saved.joblib")
    with serving(folder, "saved.joblib", EXAMPLES / "fraud.py", EXAMPLES / "digits.py") as server:
        yield server


def test_a_csv_gets_the_offline_answers_from_code_and_from_the_saved_file(server, fraud, pipeline):
    payments, _ = fraud["made_up_payments"](50, seed=1)
    request = {"content": payments.to_csv(index=False), "headers": {"content-type": "text/csv"}}
    expected = pipeline.predict_proba(payments)
    assert server.post("/fraud", **request).json() == expected[:, 1].tolist()
    assert server.post("/saved", **request).json() == [
        {"predict": bool(scores.argmax()), "predict_proba": scores.tolist()} for scores in expected
    ]


def test_the_sample_inputs(server):
    csv = (EXAMPLES / "payments.csv").read_bytes()
    urgent, groceries, _ = server.post("/fraud", content=csv, headers={"content-type": "text/csv"}).json()
    assert urgent > 0.5 > groceries
    seven = (EXAMPLES / "seven.png").read_bytes()
    assert [best["label"] for best in server.post("/digits?top_k=1", content=seven).json()] == ["7"]
    assert server.post("/digits", content=seven[:100]).status_code == 400
    language = runpy.run_path(str(EXAMPLES / "language.py"))["Language"]()
    texts = [(EXAMPLES / "sentence.json").read_text(), "Where is the station?", "Où est la gare ?"]
    assert [row[0]["label"] for row in language(texts)] == ["de", "en", "fr"]


def test_ten_thousand_requests_of_mixed_sizes_each_get_their_own_answer(server, fraud, pipeline):
    ends = np.cumsum(np.random.default_rng(0).choice([1, 1, 2, 3, 8], 10_000)).tolist()
    payments, _ = fraud["made_up_payments"](ends[-1], seed=2)
    records, expected = payments.to_dict("records"), pipeline.predict_proba(payments)[:, 1].tolist()

    spans, batch_sizes = zip([0, *ends[:-1]], ends, strict=True), []

    async def caller(session):
        for start, stop in spans:
            async with session.post("/fraud", json=records[start:stop]) as reply:
                assert await reply.json() == expected[start:stop]
                batch_sizes.append(int(reply.headers["x-batch-size"]))

    async def crowd():
        async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.gather(*(caller(session) for _ in range(256)))

    asyncio.run(crowd())
    assert len(batch_sizes) == 10_000 and max(batch_sizes) > 8
