import asyncio
import itertools
import json
import random
import subprocess
from typing import Annotated

import numpy as np
import pandas as pd
import pytest

import carpool
from carpool.cli.check import EXACT_CALLS
from carpool.config.settings import load_settings
from carpool.serving.registry import Registry
from carpool.tools.checking import Check
from carpool.tools.session import Session
from carpool.tools.sources import find_sources
from tests.serving import CARPOOL, write

ROWS = "[[1.5, 2], [3, -4], [0.25, 9], [7, 7]]"
TEXTS = ['"a"', '"bbb"', '"cc"']
COUNTER = itertools.count()


def check(model, *inputs, tolerance=1e-4, **options):
    async def report():
        registry = Registry(load_settings([model], {**EXACT_CALLS, **options}), in_process=True)
        await registry.start()
        try:
            return await Check(Session(registry, registry.sole(), ()), tolerance, 64).run(
                find_sources(inputs or [ROWS])
            )
        finally:
            await registry.stop()

    return asyncio.run(report())


def on_arrays(function):
    def model(x: np.ndarray):
        return function(x)

    return model


def on_texts(function):
    def model(texts: list[str]):
        return function(texts)

    return model


SAFE = {
    "doubles": lambda x: 2 * x,
    "rounds differently by size": lambda x: x * (1 + 1e-7 * (len(x) % 3)),
    "gives NaN": lambda x: np.where(x > 5, np.nan, x),
    "refuses some rows": lambda x: x if (x < 9).all() else int("bad"),
    "runs out of memory": lambda x: x if len(x) < 100 else np.empty(1 << 58),
}
UNSAFE = {
    "centres": lambda x: x - x.mean(axis=0),
    "centres tiny values": lambda x: (x - x.mean(axis=0)) * 1e-12,
    "centres a small column beside a large one": lambda x: np.c_[x[:, 0] * 1e9, x[:, 1] - x[:, 1].mean()],
    "centres under a little noise": lambda x: x - x.mean(axis=0) + 100 + random.random() / 10,
    "sorts": lambda x: x[np.argsort(x[:, 0])],
    "accumulates": lambda x: x.cumsum(axis=0),
    "changes only in large calls": lambda x: x + (len(x) > 200),
    "marks repeats": lambda x: x * ~pd.DataFrame(x).duplicated().to_numpy()[:, None],
    "fails in company": lambda x: x.reshape(1, 2),
    "fails alone": lambda x: x.squeeze()[:, 0],
    "shifts large integers by one": lambda x: (x[:, 0] * 2**50).astype(int) + (len(x) > 1),
}
UNSTEADY = {
    "is random": lambda x: x + np.random.random(x.shape),
    "counts its calls": lambda x: x + next(COUNTER),
}


@pytest.mark.parametrize(
    ("verdict", "function"),
    [
        pytest.param(verdict, function, id=name)
        for verdict, models in {"safe": SAFE, "unsafe": UNSAFE, "not deterministic": UNSTEADY}.items()
        for name, function in models.items()
    ],
)
def test_verdicts(verdict, function):
    report = check(on_arrays(function))
    assert report.verdict == verdict, report


def test_padding_that_shows_is_unsafe():
    pads = on_texts(lambda texts: [text.ljust(max(map(len, texts))) for text in texts])
    assert "is 'a' alone, but 'a " in check(pads, *TEXTS[:2]).reason
    assert check(on_texts(lambda texts: texts), *TEXTS).verdict == "safe"


def test_the_rows_of_one_table_keep_each_other_company(tmp_path):
    def ranks(rows: pd.DataFrame):
        return rows["x"].rank()

    path = write(tmp_path, "rows.csv", "x\n" + "\n".join(map(str, range(1000))))
    report = check(ranks, str(path))
    assert (report.verdict, report.facts[0][:9]) == ("unsafe", "rows: 64,")


def test_the_tolerance_decides():
    drifts = on_arrays(lambda x: x * (1.001 if len(x) > 1 else 1))
    assert (check(drifts).verdict, check(drifts, tolerance=0.01).verdict) == ("unsafe", "safe")


@pytest.mark.parametrize(
    ("inputs", "options", "cause"),
    [
        (["[[1, 2]]"], {}, "at least two different rows"),
        (["[[1, 2], [1, 2]]"], {}, "the same result"),
        (["[[1, 2]]", "[[1, 2, 3]]"], {}, "no two rows can share a call"),
        ([ROWS], {"max_batch_size": 1}, "max_batch_size is 1"),
        ([ROWS, "missing.npy"], {}, "could not be read"),
    ],
)
def test_evidence_that_could_not_have_shown_a_fault_proves_nothing(inputs, options, cause):
    report = check(on_arrays(lambda x: 2 * x), *inputs, **options)
    assert (report.verdict, cause in report.reason) == ("inconclusive", True), report


def test_one_class_for_every_sample_proves_nothing():
    assert check(on_arrays(lambda x: (x - x.mean()).sum(axis=1) > 1000)).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("expression", "status", "said"),
    [("2 * x", 0, "largest difference in company: 0\n"), ("x - x.mean(axis=0)", 1, "is 0.0 alone, but")],
)
def test_the_command(tmp_path, expression, status, said):
    write(tmp_path, "m.py", f"import numpy as np\ndef f(x: np.ndarray): return {expression}")
    np.save(tmp_path / "rows.npy", json.loads(ROWS))
    command = [*CARPOOL, "check", "m.py:f", "--input", "rows.npy"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (ended.returncode, said in ended.stdout, "tolerance: 0.0001" in ended.stdout) == (
        status,
        True,
        True,
    )


def test_each_row_is_also_tried_as_a_file_of_its_own(tmp_path):
    def guessed(rows: pd.DataFrame):
        return (rows.zip == "94110").tolist()

    def declared(rows: Annotated[pd.DataFrame, carpool.Columns({"zip": str})]):
        return guessed(rows)

    (path := tmp_path / "zips.csv").write_text("zip,n\n94110,1\n02134,2\n")
    report = check(guessed, str(path))
    assert report.verdict == "unsafe"
    assert "True in that file, but False in a file of its own" in report.reason
    report = check(declared, str(path))
    assert report.verdict == "safe"
    assert "rows also tried as a file of their own: 2" in report.facts
