"""How to tell, from the end of a URL, which protocol another server speaks there."""

from __future__ import annotations

import re
from typing import Literal

from . import mlflow, openai

ProtocolName = Literal["tfserving", "v2", "mlflow", "openai"]

_MODEL = r"/models/(?P<name>[^/]+?)(?:/(?:versions|labels)/(?P<version>[^/]+?))?"

ROUTE_PATTERNS: dict[ProtocolName, re.Pattern[str]] = {
    "tfserving": re.compile(f"/v1{_MODEL}:predict$"),
    "v2": re.compile(f"/v2{_MODEL}/infer$"),
    "mlflow": re.compile(f"{mlflow.PATH}$"),
    "openai": re.compile(f"{openai.PATH}$"),
}
