"""One scikit-learn forest, behind MLServer or MLflow's scoring server. Each keeps to loopback."""

import json
import subprocess
from pathlib import Path

from tests.gateway.sidecar.environments import python_of
from tests.serving import free_port

FEATURES = [f"f{number}" for number in range(20)]
NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}

_TRAIN = f"""
import pandas as pd
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier

rows, labels = make_classification(2000, {len(FEATURES)}, random_state=0)
table = pd.DataFrame(rows, columns={FEATURES})
forest = RandomForestClassifier(100, random_state=0)
"""
_SAVE = {
    "mlserver": "import joblib; joblib.dump(forest.fit(rows, labels), 'forest.joblib')",
    "mlflow": """
import mlflow.sklearn
mlflow.sklearn.save_model(
    forest.fit(table, labels), 'forest', serialization_format='cloudpickle', pip_requirements=[],
    pyfunc_predict_fn='predict_proba',
)""",
}


def prepare(name, folder):
    """Trains the forest in `folder`. Returns the server's URL, its command and its variables."""
    python, port = python_of(name), free_port()
    subprocess.run([python, "-c", _TRAIN + _SAVE[name]], cwd=folder, env=NO_TELEMETRY, check=True)
    if name == "mlflow":  # What `mlflow models serve` runs.
        app = [
            "mlflow.pyfunc.scoring_server.app:app",
            "--host",
            "127.0.0.1",
            "--port",
            port,
            "--no-access-log",
        ]
        variables = {**NO_TELEMETRY, "__pyfunc_model_path__": str(Path(folder, "forest"))}
        return f"http://127.0.0.1:{port}", [python, "-m", "uvicorn", *app], variables
    settings = {"host": "127.0.0.1", "http_port": port, "grpc_port": free_port(), "metrics_endpoint": None}
    settings |= {"debug": False, "parallel_workers": 0}
    model = {"name": "forest", "implementation": "mlserver_sklearn.SKLearnModel"}
    Path(folder, "settings.json").write_text(json.dumps(settings))
    Path(folder, "model-settings.json").write_text(
        json.dumps(model | {"parameters": {"uri": "forest.joblib"}})
    )
    return f"http://127.0.0.1:{port}", [python.with_name("mlserver"), "start", "."], {}


def request(name, rows):
    """The path and the JSON that ask this server for the rows' class probabilities."""
    if name == "mlflow":
        return "/invocations", {"dataframe_split": {"columns": FEATURES[: len(rows[0])], "data": rows}}
    tensor = {"name": "x", "shape": [len(rows), len(rows[0])], "datatype": "FP64", "data": rows}
    return "/v2/models/forest/infer", {"id": "r", "inputs": [tensor], "outputs": [{"name": "predict_proba"}]}
