"""Every inference route, in the order in which they are tried. Both HTTP lanes serve this one table."""

from . import huggingface
from .mlflow import protocol as mlflow
from .native import protocol as native
from .openai import protocol as openai
from .tfserving import protocol as tfserving
from .v2 import routes as v2

# The native route comes last, since it matches any single word.
ROUTES = [*v2.ROUTES, *tfserving.ROUTES, *huggingface.ROUTES, *openai.ROUTES, *mlflow.ROUTES, *native.ROUTES]
