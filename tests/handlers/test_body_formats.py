import gzip
import json
import math
import zlib

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from carpool.handlers import compression, jsonio, multipart, npy
from carpool.handlers.contract import BodyHints, InputLimits
from carpool.handlers.errors import BadInput, TooLarge, UnsupportedMedia
from carpool.handlers.media_types import negotiate, parse_content_type
from tests.handlers.harness import Served, form_body, npy_bytes

LIMITS = InputLimits()


def test_content_types():
    assert parse_content_type('Application/X-MsgPack ; A="b;\\"c"; d=e') == (
        "application/msgpack",
        {"a": 'b;"c', "d": "e"},
    )


@pytest.mark.parametrize(
    ("accept", "chosen"),
    [
        ("", "a/x"),
        ("*/*", "a/x"),
        ("b/*", "b/y"),
        ("*/*, b/y", "b/y"),
        ("a/x;q=0, */*", "b/y"),
        ("c/z", None),
    ],
)
def test_negotiation(accept, chosen):
    assert negotiate(accept, ["a/x", "b/y"]) == chosen


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("padding", [0, 300])
def test_json_in_any_unicode_encoding(encoding, padding):
    text, number, nan = jsonio.loads(f'["é", {2**70 + 1}, NaN]{" " * padding}'.encode(encoding), LIMITS)
    assert (text, number, math.isnan(nan)) == ("é", 2**70 + 1, True)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b'{"a": 1,\n "b": }', "line 2, column 7"),
        (b" ", "empty"),
        (b"[1,\n]", "comma"),
        (b"{'a': 1}", "double quotes"),
        (b"[1] // note", "comments"),
        (b"{}\n{}", "JSON Lines"),
        (b'"caf\xe9"', "not valid UTF-8"),
        (b'"\\ud800"', "surrogate"),
        (b"1e999", "too large"),
        (b"1" * 5000, "too many digits"),
    ],
)
def test_bad_json_names_its_cause(body, message):
    with pytest.raises(BadInput, match=message):
        jsonio.loads(body, LIMITS)


def test_a_bad_line_is_named():
    with pytest.raises(BadInput, match="line 3: invalid JSON at column 2"):
        jsonio.value_reader(BodyHints("application/x-ndjson"), LIMITS)(b"1\n\n{a}\n")


@pytest.mark.parametrize(
    ("content_type", "encode"), [("", msgspec.json.encode), ("application/msgpack", msgspec.msgpack.encode)]
)
def test_the_nesting_limit_is_exact_and_ignores_text(content_type, encode):
    read = jsonio.value_reader(BodyHints(content_type), LIMITS)
    value = ["\\", '"' + "[" * 200, "", "]" * 200]
    for _ in range(LIMITS.max_json_depth - 1):
        value = {"]": value}
    assert read(encode(value)) == value
    with pytest.raises(TooLarge, match="max_json_depth"):
        read(encode([value]))


def test_compressed_bodies_are_known_by_their_first_bytes():
    body = json.dumps(list(range(30_000))).encode()
    for sent in (
        body,
        zlib.compress(body),
        compression.compress(body, "gzip"),
        gzip.compress(body[:9]) + gzip.compress(body[9:]),
    ):
        assert compression.inflate(sent, "gzip", LIMITS) == body
    assert compression.inflate(zlib.compress(body, wbits=-15), "Deflate", LIMITS) == body
    assert compression.inflate(gzip.compress(body), "gzip", InputLimits(max_inflated_bytes=len(body))) == body
    with pytest.raises(TooLarge, match="max_inflated_bytes"):
        compression.inflate(gzip.compress(body), "gzip", InputLimits(max_inflated_bytes=len(body) - 1))
    with pytest.raises(BadInput, match="cut short"):
        compression.inflate(gzip.compress(body)[:-4], "gzip", LIMITS)
    with pytest.raises(UnsupportedMedia):
        compression.inflate(body, "br", LIMITS)


def test_npy_is_checked_before_it_is_read():
    array = np.asfortranarray(np.arange(6).reshape(2, 3))
    assert npy.read(npy.write(array), LIMITS).tolist() == array.tolist()
    with pytest.raises(BadInput, match="pickled"):
        npy.read(npy_bytes(np.array([{}]), allow_pickle=True), LIMITS)
    with pytest.raises(BadInput, match="has 47 bytes"):
        npy.read(npy.write(array)[:-1], LIMITS)


def test_multipart():
    body, content_type = form_body(
        ("a", b"\r\n--cu", '; filename="é;.txt"\r\nContent-Type: x/y'), ("b", b"", "")
    )
    assert multipart.parts(body, content_type) == [
        multipart.FormPart("a", "é;.txt", "x/y", b"\r\n--cu"),
        multipart.FormPart("b", None, "", b""),
    ]
    with pytest.raises(BadInput, match="closing boundary"):
        multipart.parts(body[:-12], content_type)
    with pytest.raises(BadInput, match="no boundary"):
        multipart.parts(body, "multipart/form-data")


SEEDS = [
    (b'[[1.5,2],[null,{"b64":"aGk="}]]', "application/json"),
    (msgspec.msgpack.encode([[1.5, 2], [3, {"a": b"x"}]]), "application/msgpack"),
    (npy_bytes(np.ones((2, 2), np.float32)), "application/x-npy"),
    (npy_bytes(np.array(["ab", "c"])), "application/x-npy"),
    (npy.write_archive({"x": np.ones(2)}), "application/x-npz"),
    (b'a;b\n1,5;"2"\n', "text/csv"),
    form_body(("x", b"[1]", '; filename="x.json"')),
]


@pytest.mark.filterwarnings("ignore")  # NumPy remarks on odd headers.
@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(st.sampled_from(SEEDS), st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), max_size=3))
def test_a_damaged_body_is_read_or_is_bad_input(seed, damage):
    body, content_type = bytearray(seed[0]), seed[1]
    for position, byte in damage:
        body[position % len(body)] = byte
    model = Served(x=np.ndarray)
    try:
        request = model.read(bytes(body), content_type)
    except BadInput:
        return
    assert len(model.seen(request)) == request.rows


@pytest.mark.parametrize("template", [b"%s", b' {"a": 1, "instances": %s}'])
def test_long_json_is_parsed_in_steps_to_the_same_value(template):
    rows = json.dumps([{"n": 2**64 + n, "text": '"],' * 200} for n in range(6000)]).encode()
    assert len(rows) > 4 << 20
    assert jsonio.loads(template % rows, InputLimits()) == json.loads(template % rows)
    with pytest.raises(BadInput, match="invalid JSON at line 1"):
        jsonio.loads(template % rows[:-2], InputLimits())
