import io
from typing import Annotated

import numpy as np
import pytest
import scipy.sparse

from carpool.handlers import npy
from carpool.handlers.errors import BadInput, TooLarge
from carpool.handlers.schema import Tensor
from tests.handlers.harness import Served, npy_bytes

DENSE = np.array([[0, 1.5, 0, 0], [0, 0, 0, 0], [2, 0, 0, 3], [0, 0, 0, 0]], np.float32)[
    :, [0, 1, 2, 3, 3, 0]
]
ROW = Annotated[np.ndarray, Tensor("int64", (2,))]


def saved(matrix):
    stream = io.BytesIO()
    scipy.sparse.save_npz(stream, matrix)
    return stream.getvalue()


@pytest.mark.parametrize(
    "layout", ["csr_matrix", "csr_array", "csc_array", "coo_array", "dia_array", "bsr_array"]
)
def test_a_sparse_matrix_is_its_dense_rows(layout):
    served = Served(x=np.ndarray)
    options = {"blocksize": (2, 3)} if layout == "bsr_array" else {}
    seen = served.seen(served.read(saved(getattr(scipy.sparse, layout)(DENSE, **options)), ""))
    np.testing.assert_array_equal(seen, DENSE, strict=True)


def test_a_sparse_matrix_is_checked_before_it_is_filled():
    served = Served(x=np.ndarray)
    with pytest.raises(TooLarge, match="once dense"):
        served.read(saved(scipy.sparse.coo_array((10**6, 10**6))))
    sound = dict(np.load(io.BytesIO(saved(scipy.sparse.csr_array(np.eye(2))))))
    for name, damaged in (
        ("indices", [0, 2]),
        ("indices", [0, -1]),
        ("indptr", [0, 10**12, 2]),
        ("shape", [2]),
    ):
        with pytest.raises(BadInput, match="not a whole sparse matrix"):
            served.read(npy.write_archive(sound | {name: np.array(damaged)}))


def test_an_optional_tensor_is_none_for_requests_that_leave_it_out():
    served = Served(lambda x, mask: x if mask is None else x * mask, x=ROW, mask=ROW | None)
    rows = np.array([[1, 2], [3, 4]])
    without = [
        served.read({"x": rows.tolist()}),
        served.read({"x": rows.tolist(), "mask": None}),
        served.read([{"x": [1, 2]}, {"x": [3, 4]}]),
        served.read(rows.tolist()),
        served.read(npy_bytes(rows), "application/x-npy"),
        served.decoder.from_tensors({"x": rows}),
    ]
    assert set(served.run(*without)) == {served.run_in_pieces(without[0], 1)} == {b"[[1,2],[3,4]]"}
    masked = served.read({"x": [1, 2], "mask": [0, 1]})
    assert masked.key != without[0].key
    assert served.run(masked) == [b"[0,2]"]
    with pytest.raises(BadInput, match="row 1 and row 0 differ"):
        served.read([{"x": [1, 2]}, {"x": [1, 2], "mask": [0, 1]}])
    with pytest.raises(BadInput, match="lacks 'x'"):
        served.read({"mask": [0, 1]})
