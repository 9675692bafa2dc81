"""Real models, served with no code, through the real clients."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient

from tests.gateway.ready.hub import libraries
from tests.serving import serving

pytestmark = pytest.mark.heavy

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXTS = [
    "What a lovely day.",
    "The film was dull, long and badly acted.",
    "Rain",
    "Ça va très bien, merci.",
] * 3
TOLERANCE = 1e-4


def pretrained(auto_class, name):
    try:
        return getattr(libraries()[1], auto_class).from_pretrained(name)
    except OSError as error:
        pytest.skip(f"cannot fetch {name}: {error}")


@pytest.fixture(scope="module")
def alone():
    """What transformers gives for each text by itself: its tokens, vector and chance of being positive."""
    torch = libraries()[0]
    tokenizer, embedder = pretrained("AutoTokenizer", MINILM), pretrained("AutoModel", MINILM)
    reader, classifier = (
        pretrained("AutoTokenizer", SST2),
        pretrained("AutoModelForSequenceClassification", SST2),
    )
    with torch.inference_mode():
        means = [embedder(**tokenizer(text, return_tensors="pt"))[0][0].mean(0) for text in TEXTS]
        positive = [
            classifier(**reader(text, return_tensors="pt")).logits[0].softmax(0)[1].item() for text in TEXTS
        ]
    return tokenizer(TEXTS)["input_ids"], np.stack([(mean / mean.norm()).numpy() for mean in means]), positive


@pytest.fixture(scope="module")
def server(alone, tmp_path_factory):
    with serving(
        tmp_path_factory.mktemp("real"), f"minilm=hf:{MINILM}", f"sst2=hf:{SST2}", max_batch_size=8
    ) as server:
        yield server


def client(server, name):
    return InferenceClient(f"{server.url}/models/{name}", token="dummy")


def test_openai_embeddings(server, alone):
    ids, vectors, _ = alone
    embed = openai.OpenAI(base_url=f"{server.url}/v1", api_key="dummy", max_retries=0).embeddings.create
    for reply in embed(model=MINILM, input=TEXTS), embed(model="minilm", input=ids, encoding_format="float"):
        np.testing.assert_allclose([one.embedding for one in reply.data], vectors, atol=TOLERANCE)
        assert reply.usage.prompt_tokens == sum(map(len, ids))
    short = embed(model="minilm", input=TEXTS[0], dimensions=64).data[0].embedding
    np.testing.assert_allclose(short, vectors[0, :64] / np.linalg.norm(vectors[0, :64]), atol=TOLERANCE)
    with ThreadPoolExecutor(len(TEXTS)) as crowd:
        replies = list(crowd.map(lambda text: embed(model="minilm", input=text), TEXTS))
    assert [reply.usage.prompt_tokens for reply in replies] == list(map(len, ids))


def test_features_and_similarity(server, alone):
    vectors, minilm = alone[1], client(server, "minilm")
    np.testing.assert_allclose(minilm.feature_extraction(TEXTS, truncate=True), vectors, atol=TOLERANCE)
    np.testing.assert_allclose(
        minilm.sentence_similarity(TEXTS[0], TEXTS), vectors @ vectors[0], atol=TOLERANCE
    )


def test_sentiment(server, alone):
    with ThreadPoolExecutor(len(TEXTS)) as crowd:
        replies = list(crowd.map(client(server, "sst2").text_classification, TEXTS))
    positive = [next(one.score for one in reply if one.label == "POSITIVE") for reply in replies]
    np.testing.assert_allclose(positive, alone[2], atol=TOLERANCE)
    reply = server.post("/models/sst2/invocations", json={"inputs": TEXTS[:2], "params": {"top_k": 1}})
    assert [row[0]["label"] for row in reply.json()["predictions"]] == ["POSITIVE", "NEGATIVE"]
