"""Carpool: an adaptive micro-batching inference gateway.

The names in `__all__` are the public interface. Every submodule is internal.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from .version import __version__ as __version__

if TYPE_CHECKING:
    from carpool.handlers.errors import BadInput
    from carpool.handlers.media.schema import Audio, Pixels, SampleRate
    from carpool.handlers.schema import Tensor
    from carpool.handlers.tables.schema import Columns

    from .batched.decorator import batched
    from .client.asynchronous import AsyncClient
    from .client.synchronous import Client
    from .errors import ClientError
    from .model.context import Context
    from .model.declaration import model, pipeline
    from .model.streaming import DONE
    from .server.asgi.app import create_app
    from .server.aws_lambda import lambda_handler
    from .server.run import serve
    from .worker.calling import call

__all__ = [
    "DONE",
    "AsyncClient",
    "Audio",
    "BadInput",
    "Client",
    "ClientError",
    "Columns",
    "Context",
    "Pixels",
    "SampleRate",
    "Tensor",
    "batched",
    "call",
    "create_app",
    "lambda_handler",
    "model",
    "pipeline",
    "serve",
]

# Imported on first use: a worker should not pay for the server, nor a text model for pandas.
_HOMES = {
    "DONE": "model.streaming",
    "AsyncClient": "client.asynchronous",
    "ClientError": "errors",
    "Client": "client.synchronous",
    "batched": "batched.decorator",
    "lambda_handler": "server.aws_lambda",
    "Audio": "handlers.media.schema",
    "BadInput": "handlers.errors",
    "Columns": "handlers.tables.schema",
    "Context": "model.context",
    "Pixels": "handlers.media.schema",
    "SampleRate": "handlers.media.schema",
    "Tensor": "handlers.schema",
    "create_app": "server.asgi.app",
    "model": "model.declaration",
    "pipeline": "model.declaration",
    "call": "worker.calling",
    "serve": "server.run",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'carpool' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"carpool.{_HOMES[name]}"), name)
        return value

    class _Package(ModuleType):
        def __setattr__(self, name: str, value: Any) -> None:
            # Importing the folders `model` and `batched` must not hide the decorators of those names.
            if name not in _HOMES or not isinstance(value, ModuleType):
                super().__setattr__(name, value)

    sys.modules[__name__].__class__ = _Package

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
