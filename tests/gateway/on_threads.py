"""A real server with its models on threads, for tests that need no worker process."""

import json
import sys

from carpool.config.settings import load_settings
from carpool.protocols.routes import ROUTES
from carpool.server.asgi.app import build_app
from carpool.server.banner import banner
from carpool.server.run import run
from carpool.server.service import Service
from carpool.serving.registry import Registry


def on_threads(python, *targets, **options):
    """The command that starts it."""
    return [python, "-P", __file__, json.dumps({"port": 0, **options}), *targets]


if __name__ == "__main__":
    settings = load_settings(sys.argv[2:], json.loads(sys.argv[1]))
    run(Service(Registry(settings, in_process=True), ROUTES), build_app, banner)
