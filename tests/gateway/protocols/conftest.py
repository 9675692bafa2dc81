from pathlib import Path

import pytest

from tests.serving import PYTHON, Server


@pytest.fixture(scope="session")
def hosted(tmp_path_factory):
    command = [PYTHON, Path(__file__).with_name("task_models.py")]
    with Server(command, tmp_path_factory.mktemp("hosted")) as server:
        yield server.wait_ready()


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
