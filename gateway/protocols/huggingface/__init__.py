"""The Hugging Face Inference API. Its clients never name the task, so the model's `task` option does."""

from ...wire.huggingface import PATH
from ..base import Route
from .chat import ChatCompletions
from .protocol import InferenceApi

ROUTES = [
    Route(PATH, InferenceApi),
    Route("/", InferenceApi),
    Route("/models/{name}/v1/chat/completions", ChatCompletions),
    Route("/v1/chat/completions", ChatCompletions),
]
