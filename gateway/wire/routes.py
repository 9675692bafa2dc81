"""How to tell, from the end of a URL, which protocol another server speaks there."""

from __future__ import annotations

import re
from typing import Literal

ProtocolName = Literal["tfserving", "v2", "mlflow", "openai"]

_MODEL = r"/models/(?P<name>[^/]+?)(?:/(?:versions|labels)/(?P<version>[^/]+?))?"

ROUTE_PATTERNS: dict[ProtocolName, re.Pattern[str]] = {
    "tfserving": re.compile(f"/v1{_MODEL}:predict$"),
    "v2": re.compile(f"/v2{_MODEL}/infer$"),
    "mlflow": re.compile("/invocations$"),
    "openai": re.compile("/v1/embeddings$"),
}
