"""Long bodies are parsed a step at a time. With tiny steps, every kind of cut is met."""

import json
import pickle
import random
from typing import Any

import msgspec
import pytest

from carpool.handlers import json_steps, jsonio, msgpack_steps
from carpool.handlers.contract import BodyHints, InputLimits
from carpool.handlers.errors import BadInput, TooLarge
from carpool.handlers.items import ItemJoiner
from carpool.handlers.packed_items import PackedItems

LIMITS = InputLimits()
read_msgpack = jsonio.value_reader(BodyHints("application/msgpack"), LIMITS)


@pytest.fixture(autouse=True)
def tiny_steps(monkeypatch):
    monkeypatch.setattr(json_steps, "STEP_BYTES", 7)
    monkeypatch.setattr(jsonio, "_UNCOUNTED_BYTES", 0)
    monkeypatch.setattr(msgpack_steps, "STEP_BYTES", 24)


def random_value(rng, depth=0):
    def text():
        return "".join(rng.choices('ab,,"\\[]{}:é\n', k=rng.choice([0, 1, 3, 40])))

    kind = rng.randrange(6 if depth < 4 else 4) if depth else rng.choice([4, 5])
    if kind == 4:
        return [random_value(rng, depth + 1) for _ in range(rng.randrange(6))]
    if kind == 5:
        return {text(): random_value(rng, depth + 1) for _ in range(rng.randrange(6))}
    return [text(), rng.randrange(-999, 999), rng.random(), None][kind]


def test_any_value_is_read_as_it_is_whole():
    rng = random.Random(0)
    for _ in range(400):
        value = random_value(rng)
        body = json.dumps(value, indent=rng.choice([None, 1]), ensure_ascii=rng.random() < 0.5).encode()
        assert repr(jsonio.loads(body, LIMITS)) == repr(value)
        assert repr(read_msgpack(msgspec.msgpack.encode(value))) == repr(value)


def test_damaged_json_is_refused_at_the_place_that_a_whole_parse_names():
    rng = random.Random(1)
    for _ in range(1500):
        text = json.dumps(random_value(rng), indent=rng.choice([None, 1]), ensure_ascii=False)
        at = rng.randrange(len(text))
        text = text[:at] + rng.choice(["", ",", "]", "}", "[", '"', ":", "1"]) + text[at + rng.randrange(2) :]
        try:
            expected = json.loads(text)
        except json.JSONDecodeError as error:
            with pytest.raises(BadInput, match=f"line {error.lineno}, column {error.colno}:"):
                jsonio.loads(text.encode(), LIMITS)
        else:
            assert jsonio.loads(text.encode(), LIMITS) == expected


def test_a_repeated_key_and_nan_survive_a_cut():
    body = b'{"a": [0], "b": [1, 2, 3, 4, 5, 6], "a": [NaN, 2, 3, 4, 5, 6, 7, 8, 9], "c": {"a": 1, "a": 2}}'
    assert repr(jsonio.loads(body, LIMITS)) == repr(json.loads(body))


def test_nesting_is_limited_across_steps():
    def nested(levels):
        return json.loads("[1,2,3," * levels + "0" + "]" * levels)

    for read, write in (
        (lambda body: jsonio.loads(body, LIMITS), msgspec.json.encode),
        (read_msgpack, msgspec.msgpack.encode),
    ):
        assert read(write(nested(128))) == nested(128)
        with pytest.raises(TooLarge, match="max_json_depth"):
            read(write(nested(129)))


def test_messagepack_that_is_cut_short_or_runs_on_is_refused():
    body = msgspec.msgpack.encode([{"a": list(range(30))}, "x" * 50])
    for damaged in [body + b"\0", *(body[:length] for length in range(len(body)))]:
        with pytest.raises(BadInput, match="invalid MessagePack"):
            read_msgpack(damaged)


@pytest.mark.parametrize("count", [3, 5000])
def test_packed_items_are_cut_and_sent_as_a_list_is(count):
    items = [{"n": number} for number in range(count)]
    piece = PackedItems.of(items, 1)[1:200][1:150]
    arrived = pickle.loads(pickle.dumps(piece, 5))
    assert list(piece) == list(arrived) == items[2:151]
    assert arrived.start == 2


@pytest.mark.parametrize("item", [Any, dict])
def test_a_model_that_changes_packed_items_leaves_them_whole_for_a_second_run(item):
    joiner, packed = ItemJoiner("xs", item), PackedItems.of([{"n": [1]}], 1)
    for _ in range(2):
        datas = [packed, [{"n": [2]}]]
        batch = joiner.join(list(map(joiner.prepare or (lambda data: data), datas)))
        assert batch == [{"n": [1]}, {"n": [2]}]
        batch[0]["n"].clear()
