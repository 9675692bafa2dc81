"""Good requests with a part replaced or damaged. None may be answered with a server's error."""

import base64
import http.client
import json
import os
import random

import pytest

from tests.gateway.protocols.samples import png, wav

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "100"))
PNG, WAV = (base64.b64encode(file).decode() for file in (png(), wav(0.01)))
TABLE = {"zip": ["1", "2"], "amount": ["3", 4]}
SPLIT = {"dataframe_split": {"columns": ["a", "b"], "index": [0], "data": [[1, 2]]}, "params": {}}
RECORDS = {"dataframe_records": [{"a": 1, "b": 2}, {"a": 3, "b": 4}]}
MESSAGES = {"model": "chat", "messages": [{"role": "user", "content": "a"}], "stream": False, "n": 1}
TURNS = {"text": "a", "past_user_inputs": ["b"], "generated_responses": ["c"]}
GOOD = [
    ("/models/text-classification", {"inputs": ["a", "b"], "parameters": {"top_k": 1}}),
    ("/models/zero-shot-classification", {"inputs": "a", "parameters": {"candidate_labels": ["a", "b"]}}),
    ("/models/feature-extraction", {"inputs": ["a"], "normalize": True, "dimensions": 2}),
    ("/models/feature-extraction", {"inputs": {"source_sentence": "a", "sentences": ["b"]}}),
    ("/models/question-answering", {"inputs": {"question": "a", "context": "b"}}),
    ("/models/table-question-answering", {"inputs": {"query": "zip", "table": TABLE}}),
    ("/models/text-generation", {"inputs": "a", "stream": True, "parameters": {"return_full_text": True}}),
    (
        "/models/text2text-generation",
        {"inputs": "a", "parameters": {"min_length": 1, "max_length": 2, "top_p": 1}},
    ),
    ("/models/conversational", {"inputs": TURNS}),
    ("/models/chat", {"inputs": TURNS}),
    ("/models/tabular-classification", {"table": TABLE}),
    ("/models/tabular-regression", {"inputs": {"data": TABLE}}),
    ("/models/automatic-speech-recognition", {"inputs": WAV, "parameters": {"language": "en"}}),
    ("/models/zero-shot-image-classification", {"image": PNG, "parameters": {"candidate_labels": "a,b"}}),
    ("/models/image-to-video", {"inputs": [PNG]}),
    ("/models/visual-question-answering", {"inputs": PNG, "image": PNG, "question": "a"}),
    ("/models/document-question-answering", {"inputs": {"image": PNG, "question": "a"}}),
    ("/models/latent-to-image", {"inputs": "AAAAAA==", "parameters": {"shape": [1, 2], "dtype": "float16"}}),
    (
        "/v1/embeddings",
        {"model": "ids", "input": [[1, 2], [3]], "dimensions": 2, "encoding_format": "base64"},
    ),
    ("/v1/embeddings", {"model": "feature-extraction", "input": ["a", "b"]}),
    ("/v1/chat/completions", MESSAGES),
    ("/models/conversational/v1/chat/completions", MESSAGES),
    *(
        (f"/models/{name}/invocations", body)
        for name in ("frame", "tabular-regression", "summarization", "question-answering", "image-to-text")
        for body in (SPLIT, RECORDS, {"inputs": {"a": [1], "b": [2]}})
    ),
]
ODD = [None, True, False, 0, -1, 1.5, 10**30, 10**400, float("nan"), float("inf"), "", "a", "\0", "1", PNG]
ODD += [
    [],
    {},
    [[]],
    [None],
    [1, "a"],
    ["a"],
    [{}],
    [[1], [2, 3]],
    {"a": None},
    {"b64": "!"},
    {"b64": "AA"},
    TABLE,
]
KEYS = [
    "inputs",
    "parameters",
    "params",
    "image",
    "table",
    "data",
    "stream",
    "prompt",
    "instances",
    "b64",
    "",
]
TYPES = ["application/json"] * 5 + [
    "",
    "text/plain",
    "text/csv",
    "multipart/form-data",
    "application/json; charset=x",
]


def mutated(value, chance):
    if not isinstance(value, list | dict) or not value or chance.random() < 0.15:
        return chance.choice([*ODD, [value], {chance.choice(KEYS): value}])
    copy = value.copy()
    key = chance.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if (roll := chance.random()) < 0.1:
        del copy[key]
    elif roll < 0.2 and isinstance(copy, dict):
        copy[chance.choice(KEYS)] = chance.choice([copy.pop(key), *ODD])
    else:
        copy[key] = mutated(copy[key], chance)
    return copy


@pytest.mark.parametrize("case", range(len(GOOD)))
def test_no_server_error(hosted, case):
    (path, good), chance = GOOD[case], random.Random(case)
    connection = http.client.HTTPConnection("127.0.0.1", hosted.port, timeout=60)
    for _ in range(ROUNDS):
        value = mutated(good, chance)
        body = json.dumps(mutated(value, chance) if chance.random() < 0.3 else value).encode()
        if chance.random() < 0.1:
            at = chance.randrange(len(body))
            body = body[:at] + chance.randbytes(chance.randrange(3)) + body[at + chance.randrange(9) :]
        connection.request("POST", path, body, {"content-type": chance.choice(TYPES)})
        reply = connection.getresponse()
        text = reply.read()
        assert reply.status in (200, 400, 404, 413, 415), f"{body[:500]}: {text}\n{hosted.log[-1500:]}"
        assert reply.status == 200 or json.loads(text).keys() & {"error", "error_code"}
    connection.close()
