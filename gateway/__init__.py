"""Carpool: an adaptive micro-batching inference gateway.

The names in `__all__` are the public interface. Every submodule is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from carpool.handlers.errors import BadInput
    from carpool.handlers.media.schema import Audio, Pixels, SampleRate
    from carpool.handlers.schema import Tensor
    from carpool.handlers.tables.schema import Columns

    from .client.asynchronous import AsyncClient
    from .client.errors import ClientError
    from .client.synchronous import Client
    from .models.context import Context
    from .models.declaration import model
    from .models.generating import DONE
    from .server.app import create_app
    from .server.aws_lambda import lambda_handler
    from .server.run import serve
    from .sidecar.batched import batched

__version__ = "0.1.0"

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
    "create_app",
    "lambda_handler",
    "model",
    "serve",
]

# Imported on first use: a worker should not pay for the server, nor a text model for pandas.
_HOMES = {
    "DONE": "models.generating",
    "AsyncClient": "client.asynchronous",
    "ClientError": "client.errors",
    "Client": "client.synchronous",
    "batched": "sidecar.batched",
    "lambda_handler": "server.aws_lambda",
    "Audio": "handlers.media.schema",
    "BadInput": "handlers.errors",
    "Columns": "handlers.tables.schema",
    "Context": "models.context",
    "Pixels": "handlers.media.schema",
    "SampleRate": "handlers.media.schema",
    "Tensor": "handlers.schema",
    "create_app": "server.app",
    "model": "models.declaration",
    "serve": "server.run",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'carpool' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"carpool.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
