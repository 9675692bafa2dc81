from pathlib import Path

import pytest

from tests.gateway.on_threads import on_threads
from tests.gateway.protocols.v2.wire import with_grpc
from tests.serving import PYTHON, Server, write

SPARE = """
    import carpool

    @carpool.model
    class Spare:
        def __init__(self, word: str = "plain"):
            self.word = word

        def __call__(self, texts: list[str]) -> list[str]:
            return [self.word for _ in texts]
"""


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("v2")
    write(folder, "model.py", Path(__file__).with_name("models.py").read_text())
    write(folder, "spare.py", SPARE)
    options = {"grpc_port": 0, "allow_control": True, "allow_shared_memory": True, "max_body_bytes": 8 << 20}
    options["max_wait_ms"] = 0  # So that what is queued runs as one call, however slow the machine.
    with Server(on_threads(PYTHON, "model.py", "spare.py", **options), folder) as started:
        yield with_grpc(started.wait_ready())
        assert "the server could not handle" not in started.log
