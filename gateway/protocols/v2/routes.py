"""The inference routes under /v2."""

from ..base import Route
from .generate import Generate, GenerateStream
from .rest import Infer, InferStream

MODEL_PATHS = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")

_VERBS = {
    "infer": Infer,
    "infer_stream": InferStream,
    "generate": Generate,
    "generate_stream": GenerateStream,
}

ROUTES = [Route(f"{path}/{verb}", protocol) for verb, protocol in _VERBS.items() for path in MODEL_PATHS]
