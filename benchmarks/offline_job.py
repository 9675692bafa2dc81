"""`carpool run --output-file` against pandas plus the model in a script: python -m benchmarks.offline_job

Both are timed from the start of the process to its end. `--memory` gives the peak at two sizes instead.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import joblib
import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression

MILLION = 1_000_000
FEATURES = [f"x{number}" for number in range(10)]
MODELS = {
    "linear": LogisticRegression(),
    "boosted": HistGradientBoostingClassifier(max_iter=50, random_state=0),
    "forest": RandomForestClassifier(50, max_depth=8, random_state=0),
}
OWN_MODEL = """
import joblib, pandas as pd

model = joblib.load("model.joblib")

def score(rows: pd.DataFrame):
    return {"predict_proba": model.predict_proba(rows[model.feature_names_in_])}
"""
PLAIN = """
import joblib, pandas as pd

model, rows = joblib.load("model.joblib"), pd.read_parquet("rows.parquet")
scores = model.predict_proba(rows[model.feature_names_in_])
pd.DataFrame({"id": rows.id, "predict_proba_0": scores[:, 0], "predict_proba_1": scores[:, 1]}).to_parquet(
    "plain.parquet"
)
"""
RUN = [sys.executable, "-m", "carpool", "run", "-i", "rows.parquet", "--keep-columns", "id"]
RUN += ["--output-file", "carpool.parquet"]
COMMANDS = {
    "plain": [sys.executable, "-c", PLAIN],
    "model file": [*RUN, "model.joblib", "--init", '{"outputs": ["predict_proba"]}'],
    "own function": [*RUN, "own.py:score"],
}


def prepare(folder: Path, model: str, millions: int) -> None:
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(MILLION, len(FEATURES))), columns=FEATURES)
    training = rows[:5000]
    joblib.dump(MODELS[model].fit(training, training.sum(axis=1) > 0), folder / "model.joblib")
    (folder / "own.py").write_text(OWN_MODEL)
    table = pa.Table.from_pandas(rows.assign(id=np.arange(MILLION) + 10**18))
    with pq.ParquetWriter(folder / "rows.parquet", table.schema) as writer:
        for _ in range(millions):
            writer.write_table(table)


def seconds(command: list[str], folder: Path) -> float:
    began = time.perf_counter()
    subprocess.run(command, cwd=folder, check=True, stderr=subprocess.DEVNULL, timeout=300)
    return time.perf_counter() - began


def peak_megabytes(command: list[str], folder: Path) -> float:
    """Resident, in all its processes together."""
    process, peak = psutil.Popen(command, cwd=folder), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(one.memory_info().rss for one in [process, *process.children(True)]))
        time.sleep(0.05)
    assert process.returncode == 0
    return peak / 1e6


def compare_times(folder: Path, model: str, repeats: int) -> None:
    prepare(folder, model, 1)
    times: dict[str, list[float]] = {name: [] for name in COMMANDS}
    for _ in range(repeats):
        for name, command in COMMANDS.items():
            times[name].append(seconds(command, folder))
            if name != "plain":
                got = pd.read_parquet(folder / "carpool.parquet").drop(columns="error")
                pd.testing.assert_frame_equal(got, pd.read_parquet(folder / "plain.parquet"))
    for name, taken in times.items():
        ratio = median(one / plain for one, plain in zip(taken, times["plain"], strict=True))
        print(f"{model:8} {name:13} {median(taken):5.2f} s  {ratio:.2f} times the script's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--memory", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        for model in arguments.models:
            if not arguments.memory:
                compare_times(Path(name), model, arguments.repeats)
                continue
            for millions in (1, 10):
                prepare(Path(name), model, millions)
                peak = peak_megabytes(COMMANDS["model file"], Path(name))
                print(f"{model:8} {millions:2} million rows  {peak:.0f} MB")


if __name__ == "__main__":
    main()
