import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from carpool.errors import StartupError
from carpool.runners.upstream.link import UpstreamResponse
from carpool.sidecar.dialects import Embeddings, Invocations, ListRoute, Predict
from carpool.sidecar.open_inference import OpenInference
from carpool.sidecar.routes import Routes
from carpool.sidecar.sharing import Extras, share_out
from carpool.wire import rows
from carpool.wire.rows import Mismatch
from carpool.wire.v2.tensors import JSON_LENGTH

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text('Na\\"N[],Infinity é'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab", max_size=2), inner, max_size=2),
    max_leaves=4,
)


def read(dialect, document, headers=None):
    return dialect.read(document if type(document) is bytes else json.dumps(document).encode(), headers or {})


def results(dialect, document, count, extras=None, alone=False):
    return dialect.results(
        UpstreamResponse(200, [], json.dumps(document).encode()), count, extras or Extras(), alone
    )


@seeded
@given(st.lists(st.lists(values, min_size=1, max_size=3), min_size=1, max_size=4))
def test_rows_come_back_to_their_requests_unchanged(requests):
    dialect = Predict()
    trees = [read(dialect, {"instances": instances}).tree for instances in requests]
    sent = json.loads(dialect.write_request(rows.join(trees))[0])["instances"]
    tree = results(dialect, {"predictions": sent}, len(sent))
    shares = dialect.shares(tree, trees, list(map(len, requests)))
    replies = [json.loads(dialect.write_reply(share, None)[0])["predictions"] for share in shares]
    assert repr(replies) == repr(requests)


def test_numbers_keep_their_spelling():
    spelt = b'{"instances":[1.10,1E2,-0.0,0.1234567890123456789012345,123456789012345678901234567890]}'
    assert Predict().write_request(read(Predict(), spelt).tree)[0] == spelt


@seeded
@given(st.integers(0, 10**6), st.lists(st.integers(1, 1000), min_size=1, max_size=20))
def test_shares_of_a_total_add_up_and_are_in_proportion(total, weights):
    shares = share_out(total, [1] * len(weights), weights)
    assert sum(shares) == total
    assert all(
        abs(share - total * weight / sum(weights)) <= 1 for share, weight in zip(shares, weights, strict=True)
    )


def tensor(shape=(1, 2), data=(1, 2), **fields):
    return {"name": "x", "shape": shape, "datatype": "FP32", "data": data, **fields}


@pytest.mark.parametrize(
    ("dialect", "document"),
    [
        (OpenInference(), {"inputs": [tensor(data=[1, 2, 3])]}),
        (OpenInference(), {"inputs": [tensor((2, 2), [[1], [2, 3, 4]])]}),
        (OpenInference(), {"inputs": [tensor((2, 2), [[1, 2, 3, 4]])]}),
        (OpenInference(), {"inputs": [tensor(data=[1, [2]])]}),
        (OpenInference(), {"inputs": [tensor((), [1])]}),
        (OpenInference(), {"inputs": [tensor((-1, -2))]}),
        (OpenInference(), {"inputs": [tensor(), tensor((2, 1))]}),
        (OpenInference(), {"inputs": []}),
        (OpenInference(), {"inputs": [tensor()], "id": 7}),
        (OpenInference(), {"inputs": [tensor()], "parameters": {"sequence_id": 7}}),
        (OpenInference(), {"inputs": [tensor()], "outputs": [{"parameters": {"shared_memory_region": "r"}}]}),
        (OpenInference(), {"inputs": [tensor(novelty=1)]}),
        (Predict(), {"instances": [1], "inputs": [1]}),
        (Predict(), {"inputs": {"a": [1], "b": [1, 2]}}),
        (Predict(), {"inputs": {"a": [1], "scale": 2}}),
        (Predict(), b'{"instances":[' + b"[" * 5000 + b"]" * 5000 + b"]}"),
        (Predict(), b'{"instances":[1NaN]}'),
        (Invocations(), {"dataframe_split": {"data": [[1]], "index": [1, 2]}}),
        (Invocations(), {"messages": [{"role": "user"}]}),
        (Embeddings(), {"input": ["a", [1]]}),
        (Embeddings(), {"input": []}),
        (Embeddings(), {"input": ""}),
        (ListRoute(), {"texts": ["a"], "labels": ["b"]}),
        (ListRoute("texts"), ["a"]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_be_merged_safely_is_not(dialect, document):
    with pytest.raises(rows.UNREADABLE):
        read(dialect, document)


@pytest.mark.parametrize(
    ("datatype", "data"), [("FP32", bytes(12)), ("FP32", bytes(4)), ("BYTES", b"\x09\0\0\0ab\0\0\0\0")]
)
def test_binary_data_that_does_not_fill_its_shape_is_not_merged(datatype, data):
    described = {
        "name": "x",
        "shape": [2],
        "datatype": datatype,
        "parameters": {"binary_data_size": len(data)},
    }
    header = json.dumps({"inputs": [described]}).encode()
    with pytest.raises(rows.UNREADABLE):
        read(OpenInference(), header + data, {JSON_LENGTH: str(len(header))})


@pytest.mark.parametrize("data", [[1, 2, 3, 4, 5, 6], [[1, 2], [3, 4], [5, 6]]])
def test_tensors_are_cut_and_joined_by_rows(data):
    dialect = OpenInference()
    tree = read(dialect, {"inputs": [tensor((3, 2), data)]}).tree
    body, _ = dialect.write_request(rows.join([rows.cut(tree, 2, 3), rows.cut(tree, 0, 2)]))
    third = len(data) // 3
    assert json.loads(body) == {"inputs": [tensor([3, 2], data[-third:] + data[:-third])]}


def test_frames_share_a_key_only_with_equal_columns_and_column_types():
    def key(columns, row):
        return read(Invocations(), {"dataframe_split": {"columns": columns, "data": [row]}}).key

    assert key(["a", "b"], [1, 2.5]) == key(["a", "b"], [3, 4.5])
    assert len({key(["a", "b"], [1, 2.5]), key(["b", "a"], [1, 2.5]), key(["a", "b"], [1.5, 2])}) == 3


def test_a_list_in_the_reply_that_may_be_a_neighbours_is_never_copied():
    dialect, extras = ListRoute("", "labels"), Extras()
    results(dialect, {"labels": [1], "flagged": []}, 1, extras, alone=True)
    for flagged in (["card 4111"], ["a", "b"]):
        with pytest.raises(Mismatch):
            results(dialect, {"labels": [1, 2], "flagged": flagged}, 2, extras)


def test_embeddings_with_wrong_indexes_are_not_sliced():
    with pytest.raises(Mismatch):
        results(Embeddings(), {"data": [{"index": 0}, {"index": 0}]}, 2)


@pytest.mark.parametrize("text", ["predict", "/a,b,c,d", "/a?b", "/_carpool/metrics"])
def test_a_bad_batch_route_stops_start_up(text):
    with pytest.raises(StartupError, match="--batch-route"):
        Routes([text])
