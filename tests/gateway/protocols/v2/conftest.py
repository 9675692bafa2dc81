from pathlib import Path

import pytest

from tests.gateway.protocols.v2.wire import with_grpc
from tests.serving import PYTHON, Server, write

# Models on threads: a process for each of a dozen would take longer to start than all these tests.
LAUNCHER = """
    from carpool.config.settings import load_settings
    from carpool.serving.registry import Registry
    from carpool.protocols.routes import ROUTES
    from carpool.server.asgi.app import build_app
    from carpool.server.banner import banner
    from carpool.server.run import run
    from carpool.server.service import Service

    options = dict(port=0, grpc_port=0, allow_control=True, allow_shared_memory=True, max_body_bytes=8 << 20)
    options["max_wait_ms"] = 0  # So that what is queued runs as one call, however slow the machine.
    settings = load_settings(["model.py", "spare.py"], options)
    run(Service(Registry(settings, in_process=True), ROUTES), build_app, banner)
"""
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
    with Server([PYTHON, write(folder, "launch.py", LAUNCHER)], folder) as started:
        yield with_grpc(started.wait_ready())
        assert "the server could not handle" not in started.log
