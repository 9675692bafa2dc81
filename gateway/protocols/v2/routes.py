"""The inference routes under /v2."""

from ...wire.v2.rest import MODEL_PATHS
from ..base import Route
from .generate import Generate, GenerateStream
from .rest import Infer, InferStream

_VERBS = {
    "infer": Infer,
    "infer_stream": InferStream,
    "generate": Generate,
    "generate_stream": GenerateStream,
}

ROUTES = [Route(f"{path}/{verb}", protocol) for verb, protocol in _VERBS.items() for path in MODEL_PATHS]
