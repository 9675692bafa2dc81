"""The Hugging Face Inference API's shapes that today's Python client does not send."""

import base64
import io
import subprocess
from functools import partial

import numpy as np
import pytest
from PIL import Image

from tests.gateway.protocols.samples import png, wav
from tests.serving import CARPOOL, serving, write

PNG = base64.b64encode(png()).decode()


@pytest.fixture
def post(hosted):
    return lambda name, body=None, **options: hosted.post(f"/models/{name}", json=body, **options)


@pytest.mark.parametrize(
    ("body", "summary"),
    [
        (b"abcdef", "abc"),
        (b'"abcdef"', "abc"),
        (b"12345", "123"),
        (b"[MASK] is plain text", "[MA"),
        ("éèêë".encode(), "éèê"),
        (b'{"inputs": "abcdef", "parameters": null, "options": {"wait_for_model": true}}', "abc"),
        (b'{"inputs": "abcdef", "parameters": {"max_length": "2", "min_length": null}}', "ab"),
    ],
)
def test_text_comes_wrapped_bare_or_plain(post, body, summary):
    assert post("summarization", content=body).json() == [{"summary_text": summary}]


@pytest.mark.parametrize(
    ("name", "body", "reply"),
    [
        ("summarization", {"inputs": ["abcd", "wxyz"]}, [{"summary_text": "abc"}, {"summary_text": "wxy"}]),
        (
            "text-classification",
            {"inputs": ["a", "b"], "top_k": 1},
            [[{"label": "short", "score": 0.75}]] * 2,
        ),
        (
            "zero-shot-classification",
            {"inputs": "cat", "parameters": {"candidate_labels": "dog, cat"}},
            [{"label": "cat", "score": 1}, {"label": "dog", "score": 0}],
        ),
        (
            "question-answering",
            {"question": "a", "context": "bc"},
            {"answer": "b", "score": 1, "start": 0, "end": 1},
        ),
        ("text-ranking", {"query": "a", "texts": ["b", "a", "a"], "top_k": 1}, [{"index": 1, "score": 1}]),
        ("tabular-regression", {"inputs": {"data": {"a": ["1"], "b": ["2"]}}}, [3]),
        ("image-to-text", {"image": PNG}, [{"generated_text": "6 wide"}]),
        (
            "image-to-text",
            {"inputs": [PNG, f"data:image/png;base64,{PNG}"]},
            [{"generated_text": "6 wide"}] * 2,
        ),
        ("chat", {"inputs": "hi"}, None),
    ],
)
def test_older_shapes(post, name, body, reply):
    history = {"past_user_inputs": ["hi"], "generated_responses": ["u"]}
    assert post(name, body).json() == (reply or {"generated_text": "u", "conversation": history})


def test_a_conversation_grows(post):
    turns = {"past_user_inputs": ["a"], "generated_responses": ["b"]}
    assert post("conversational", {"inputs": {"text": "c", **turns}}).json() == {
        "generated_text": "1:c",
        "conversation": {"past_user_inputs": ["a", "c"], "generated_responses": ["b", "1:c"]},
    }


@pytest.mark.parametrize(
    ("name", "body", "problems"),
    [
        ("summarization", {"inputs": 4}, ["inputs is 4"]),
        ("feature-extraction", {"inputs": []}, ["inputs is empty"]),
        ("feature-extraction", {"inputs": ["a", None]}, ["inputs[1] is missing"]),
        (
            "question-answering",
            {"inputs": {"question": 1}},
            ["inputs.question is 1", "inputs.context is missing"],
        ),
        (
            "zero-shot-classification",
            {"inputs": "a", "parameters": {"candidate_labels": []}},
            ["candidate_labels"],
        ),
        ("sentence-similarity", {"inputs": {"source_sentence": "a", "sentences": "b"}}, ["inputs.sentences"]),
        ("tabular-regression", {"table": {"a": [1], "b": [1, 2]}}, ["'a' has 1 and 'b' has 2"]),
        (
            "summarization",
            {"inputs": "a", "parameters": {"min_length": 9, "max_length": 2}},
            ["greater than"],
        ),
        ("text-generation", {"inputs": ["a", "b"], "stream": True}, ["one input"]),
        ("image-to-text", {"parameters": {}}, ["inputs is missing"]),
        ("latent-to-image", {"inputs": "AAAA", "parameters": {"shape": [0]}}, ["'shape'", "'dtype'"]),
        ("latent-to-image", {"inputs": "AAAA", "shape": [2], "dtype": "float16"}, ["has 3 bytes"]),
    ],
)
def test_validation_lists_every_problem(post, name, body, problems):
    reply = post(name, body)
    assert reply.status_code == 400
    assert all(part in text for part, text in zip(problems, reply.json()["error"], strict=True))


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("min_length", 1, 0),
        ("max_length", 500, 501),
        ("top_k", 1, 1.5),
        ("top_p", 1, 1.01),
        ("max_time", 120, 121),
        ("temperature", 0, -1),
        ("repetition_penalty", 100, True),
        ("num_return_sequences", 10, 11),
    ],
)
def test_generation_limits(post, name, good, bad):
    ask = partial(post, "text2text-generation")
    assert ask({"inputs": "a", "parameters": {name: good}}).json() == [
        {"generated_text": f"a { ({name: good}) }"}
    ]
    assert name in ask({"inputs": "a", "parameters": {name: bad}}).json()["error"][0]


def test_other_errors_are_one_string(post, hosted):
    assert "invalid JSON at line 1" in post("summarization", content=b'{"inputs": ').json()["error"]
    assert "unknown parameter 'colour'" in post("summarization", {"inputs": "a", "colour": 1}).json()["error"]
    assert "has no task" in post("echo", {"inputs": "a"}).json()["error"]
    assert "/models/NAME" in hosted.post("/", json={"inputs": "a"}).json()["error"]


def test_a_files_name_is_never_opened(post, tmp_path):
    (path := tmp_path / "sound.wav").write_bytes(wav())
    assert post("speech-segmentation", content=str(path)).status_code == 415
    assert post("speech-segmentation", content=path.read_bytes()).json() == [
        {"class": "a", "start": 0, "end": 0.5}
    ]


def test_a_model_of_bytes_gets_and_gives_the_file_itself(post):
    assert post("text-to-video", {"inputs": "rain"}).content == b"\0film of rain"
    assert post("image-to-video", content=png()).content == b"\x89PNG"
    assert post("image-to-video", {"inputs": PNG, "parameters": {"prompt": "!"}}).content == b"\x89PNG!"


@pytest.mark.parametrize("labels", [["a"], ["score"], ["label", "score"], ["labels", "scores"]])
def test_any_word_can_be_a_label(post, labels):
    reply = post("zero-shot-image-classification", {"inputs": PNG, "candidate_labels": labels})
    assert [one["label"] for one in reply.json()] == labels[::-1]


def test_an_upload(post):
    assert post("image-to-text", files={"file": png()}).json() == [{"generated_text": "6 wide"}]


@pytest.mark.parametrize(
    ("name", "accept", "given"),
    [
        ("text-to-image", "*/*", "image/jpeg"),
        ("text-to-image", "application/json, image/avif, image/webp;q=0.1, image/png", "image/png"),
        ("text-to-image", "image/tiff", "image/tiff"),
        ("text-to-speech", "audio/unheard", "audio/flac"),
        ("text-to-speech", "audio/mpeg", "audio/mpeg"),
        ("text-to-speech", "audio/ogg, audio/wav", "audio/ogg"),
    ],
)
def test_accept_picks_the_format(post, name, accept, given):
    reply = post(name, {"inputs": "a"}, headers={"accept": accept})
    assert reply.headers["content-type"] == given
    assert name != "text-to-image" or Image.open(io.BytesIO(reply.content)).get_format_mimetype() == given


@pytest.mark.parametrize("dtype", ["float16", "float32", "bfloat16"])
def test_latents(post, dtype):
    values = np.full(6, 96, "<f4" if dtype == "bfloat16" else dtype)
    raw = (values.view("<u2")[1::2] if dtype == "bfloat16" else values).tobytes()
    body = {"inputs": base64.b64encode(raw).decode(), "parameters": {"shape": [1, 2, 3], "dtype": dtype}}
    for reply in (
        post("latent-to-image", body),
        post("latent-to-image", content=raw, params=body["parameters"]),
    ):
        image = Image.open(io.BytesIO(reply.content))
        assert (image.size, image.getpixel((0, 0))) == ((6, 1), 96)


def test_compute_headers(post):
    headers = post("question-answering", {"inputs": {"question": "é", "context": "bc"}}).headers
    assert (headers["x-compute-type"], headers["x-compute-characters"]) == ("cpu", "3")
    assert f"{float(headers['x-compute-time']):.3f}" == headers["x-compute-time"]
    assert post("image-to-text", {"inputs": [PNG, PNG]}).headers["x-compute-images"] == "2"
    assert post("audio-classification", content=wav(0.25, 8000)).headers["x-compute-audio-length"] == "0.25"


def test_a_model_that_picks_its_device_names_it(post, hosted):
    for body in {"inputs": "a"}, {"inputs": ["a"] * 300}, {"inputs": "a", "dimensions": 1}:
        assert post("placed", body).headers.get_list("x-compute-type") == ["gpu"]
    assert "x-compute-type" not in hosted.post("/placed", json="a").headers


def test_shortened_vectors_keep_their_scale_if_asked(post, hosted):
    for name in "feature-extraction", "placed":
        assert post(name, {"inputs": "xxa", "dimensions": 2, "normalize": False}).json() == [3, 1]
        assert post(name, {"inputs": "xxa", "dimensions": 1}).json() == [1]
    body = {"model": "placed", "input": "xxa", "dimensions": 2, "normalize": False}
    assert hosted.post("/v1/embeddings", json=body).json()["data"][0]["embedding"] == [3, 1]


def test_the_lora_header_is_a_parameter(post):
    (reply,) = post("text2text-generation", {"inputs": "a"}, headers={"lora": "org/style"}).json()
    assert reply == {"generated_text": "a {'lora_adapter': 'org/style'}"}
    assert "lora_adapter" in post("summarization", {"inputs": "a"}, headers={"lora": "x"}).json()["error"]


def test_an_async_models_warning(post, hosted):
    assert post("grumbler", content=b"abc").json() == {"text": "heard", "warnings": ["3 bytes are few"]}
    assert "3 bytes are few" in hosted.log


WARNER = """
import logging, threading
import carpool
from holding import hold

quiet = logging.getLogger("library")
quiet.propagate = False

@carpool.model(task="question-answering")
def warner(rows: list[dict], *, contexts: list[carpool.Context]):
    other = threading.Thread(target=quiet.warning, args=["from another thread"])
    other.start()
    other.join()
    for row, context in zip(rows, contexts):
        if row["question"] == "hold":
            hold()
        if row["question"] == "fail":
            raise ValueError("it failed")
        quiet.warning("logged %s", row["question"])
        quiet.error("an error")
        context.warnings.append(f"added {row['question']}")
        context.response_headers["x-compute-type"] = "tpu"
    return [{"answer": row["question"]} for row in rows]
"""


@pytest.mark.parametrize("lane", ["express", "asgi"])
def test_a_caller_gets_only_its_own_warnings(tmp_path, lane):
    with serving(tmp_path, source=WARNER, lane=lane, max_wait_ms=0) as server:

        def ask(question, path="/"):
            return server.post(path, json={"question": question, "context": ""})

        alone = ask("a")
        assert alone.json() == {"answer": "a", "warnings": ["added a", "logged a"]}
        assert alone.headers.get_list("x-compute-type") == ["tpu"]
        assert not [name for name in alone.headers if "warn" in name]
        calls = [partial(ask, "b"), partial(ask, "c"), partial(ask, "d", "/warner")]
        replies = server.together(partial(ask, "hold"), calls)
        for reply, name in zip(replies[:2], "bc", strict=True):
            own = [f"added {name}", f"logged {name}"]
            assert reply.json()["warnings"] == (own if reply.headers["x-batch-size"] == "1" else own[:1])
        assert replies[2].json() == {"answer": "d"}
        assert {reply.headers["x-batch-size"] for reply in replies} != {"1"}
        failed, kept = server.together(partial(ask, "hold"), [partial(ask, "fail"), partial(ask, "e")])
        assert (failed.json(), kept.json()["warnings"]) == ({"error": "it failed"}, ["added e", "logged e"])


def test_an_unknown_task_stops_start_up(tmp_path):
    model = write(tmp_path, "model.py", "def same(items):\n    return items")
    command = [*CARPOOL, "serve", f"{model}:same", "--port=0", "--task=sumarisation"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert ended.returncode and "the nearest known one is 'summarization'" in ended.stderr
