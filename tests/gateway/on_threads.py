"""A real server with its models on threads, for tests that need no worker process."""

import json
import sys

from carpool.config.settings import load_settings
from carpool.server.asgi.app import build_app
from carpool.server.banner import banner
from carpool.server.run import run
from carpool.server.service import model_service


def on_threads(python, *targets, **options):
    """The command that starts it."""
    return [python, "-P", __file__, json.dumps({"port": 0, **options}), *targets]


if __name__ == "__main__":
    settings = load_settings(sys.argv[2:], json.loads(sys.argv[1]))
    run(model_service(settings, in_process=True), build_app, banner)
