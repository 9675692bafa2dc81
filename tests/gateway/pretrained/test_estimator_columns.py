import json
import sys

import numpy as np
import pandas as pd
import pytest

from carpool.config.targets import parse_target
from carpool.errors import StartupError
from carpool.handlers.errors import BadInput
from carpool.model.signature import read_signature
from carpool.pretrained.joblib_file import Estimator
from tests.handlers.harness import Served
from tests.serving import serving

joblib = pytest.importorskip("joblib", reason="needs the sklearn extra")

from sklearn.compose import make_column_transformer  # noqa: E402
from sklearn.linear_model import Ridge  # noqa: E402
from sklearn.pipeline import make_pipeline  # noqa: E402
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder  # noqa: E402

ROWS = pd.DataFrame({"zip": ["02134", "94110", "10001"], "store": [1, 2, 3], "vip": [False, True, False]})


def encoded(step=None, rows=ROWS):
    steps = [FunctionTransformer(step)] if step else []
    return make_pipeline(*steps, OneHotEncoder(handle_unknown="ignore"), Ridge()).fit(rows, [1, 5, 9])


def answer(model, body, content_type="text/csv"):
    served = Served(**read_signature(model)[1].inputs)
    return model(served.seen(served.read(body.encode(), content_type)))["predict"].tolist()


@pytest.mark.parametrize("step", [None, pd.DataFrame.copy, lambda rows: rows[["vip", "store", "zip"]]])
def test_an_encoders_categories_type_its_columns(step):
    pipeline = encoded(step)
    model, right = Estimator(pipeline), pytest.approx(pipeline.predict(ROWS)[1])
    assert answer(model, "zip,store,vip\n94110,2,yes\n") == [right]
    assert answer(model, "zip,store,vip\n94110,2,True\n02134,1,no\n")[0] == right
    assert answer(model, json.dumps({"zip": "94110", "store": "2", "vip": True}), "application/json") == [
        right
    ]


def test_a_step_that_makes_text_of_numbers_takes_both():
    pipeline = encoded(lambda rows: rows.astype(str), ROWS[["store"]])
    model, right = Estimator(pipeline), [pytest.approx(pipeline.predict(ROWS[["store"]])[1])]
    assert answer(model, "store\n2\n") == answer(model, '{"store": 2}', "application/json") == right


def test_none_is_a_category_of_its_own():
    rows = pd.DataFrame({"zip": pd.Series(["a", None, "b"], dtype=object)})
    pipeline = encoded(rows=rows)
    assert answer(Estimator(pipeline), '{"zip": null}', "application/json") == [
        pytest.approx(pipeline.predict(rows)[1])
    ]


def test_an_untyped_column_is_named_and_never_guessed(caplog):
    pipeline = encoded(lambda rows: rows.astype({"zip": str}).rename(columns={"zip": "area"}))
    model = Estimator(pipeline)
    assert "columns: 'zip'." in caplog.text and '{ "zip" = "str" }' in caplog.text
    for others in ("", "N1 9GU,1,no\n", "10001,1,no\n" * 30_000):
        with pytest.raises(BadInput, match="column 'zip': '94110' may or may not be text"):
            answer(model, f"zip,store,vip\n94110,2,yes\n{others}")
    declared = Estimator(pipeline, columns={"zip": "str"})
    assert answer(declared, "zip,store,vip\n94110,2,yes\n") == [pytest.approx(pipeline.predict(ROWS)[1])]


def test_a_column_of_numbers_takes_booleans():
    columns = make_column_transformer((OneHotEncoder(), ["zip"]), remainder="passthrough")
    pipeline = make_pipeline(columns, Ridge()).fit(ROWS, [1, 5, 9])
    model, right = Estimator(pipeline), pytest.approx(pipeline.predict(ROWS))
    assert answer(model, ROWS.to_csv(index=False)) == right
    assert answer(model, ROWS.to_json(orient="records"), "application/json") == right


def test_the_example_types_columns(tmp_path, monkeypatch):
    source = "def renamed(rows):\n    return rows.add_prefix('raw ')\n"
    (tmp_path / "renaming.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    pipeline = encoded(__import__("renaming").renamed)
    joblib.dump(pipeline, tmp_path / "m.pkl")
    del sys.modules["renaming"]
    config = 'format = 1\n[models.m]\ntarget = "m.pkl"\nexample = { zip = "10001", store = 3, vip = false }\n'
    (tmp_path / "carpool.toml").write_text(config)
    with serving(tmp_path, "carpool.toml") as server:
        headers = {"content-type": "text/csv", "accept": "application/json"}
        reply = server.post("/m", content="zip,store,vip\n94110,2,yes\n", headers=headers)
        assert reply.json() == [{"predict": pytest.approx(pipeline.predict(ROWS)[1])}]


@pytest.mark.parametrize(
    ("step", "shares"),
    [
        (np.log1p, True),
        (lambda rows: rows - rows.mean(), False),
        (lambda rows: rows.fillna(rows.mean()).fillna(0), False),
        (lambda rows: rows.sort_values("a"), False),
        (lambda rows: rows.drop_duplicates(), False),
    ],
)
def test_rows_run_alone_if_company_changes_them(step, shares, caplog):
    pipeline = make_pipeline(FunctionTransformer(step), Ridge()).fit(
        pd.DataFrame({"a": [1.0, 2, 4]}), [1, 2, 4]
    )
    rows = pd.DataFrame({"a": [9.0, 2, 9]})
    alone = [pipeline.predict(rows.iloc[[place]])[0] for place in range(3)]
    assert Estimator(pipeline)(rows)["predict"].tolist() == pytest.approx(alone)
    assert ("one by one" not in caplog.text) == shares


def test_a_model_that_cannot_answer_its_own_row_does_not_start():
    pipeline = encoded()
    pipeline[-1].coef_ = pipeline[-1].coef_[1:]
    with pytest.raises(StartupError, match="cannot answer a row made from its own metadata"):
        Estimator(pipeline)


def test_files_are_known_by_content_and_named_clear_of_routes(tmp_path):
    (tmp_path / "v1.joblib").touch()
    assert parse_target("v1.joblib", tmp_path).name == "v1-model"
    (tmp_path / "rows.json").write_text('[{"a": 1}]')
    with pytest.raises(StartupError, match="holds no XGBoost model"):
        parse_target("rows.json", tmp_path)
