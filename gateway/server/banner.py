"""What is printed once the server is ready."""

from __future__ import annotations

import base64
import mimetypes
import shlex

from ..models.samples import sample_request
from ..models.served import ServedModel
from .service import Service

_LONGEST_BODY = 4000


def banner(service: Service, url: str) -> str:
    lines = [f"Carpool is ready at {url} (docs: {url}/docs)"]
    key = "" if service.access.is_open else " -H 'x-api-key: YOUR_KEY'"
    for model in service.registry:
        lines += ["", f"  {model.name}: POST {url}/{model.name}", f"    {curl_line(model, url)}{key}"]
    return "\n".join(lines) + "\n"


def curl_line(model: ServedModel, url: str) -> str:
    sample, inputs = sample_request(model), model.signature.inputs
    command = ["curl", f"{url}/{model.name}{sample.query if sample else ''}"]
    if model.signature.streams:
        command.append("--no-buffer")
    if sample is not None and sample.body is not None and len(sample.body) <= _LONGEST_BODY:
        body = sample.body
        if sample.content_type != "application/json":
            body = b'{"b64":"%b"}' % base64.b64encode(body)
        command += ["-H", "content-type: application/json", "-d", body.decode()]
    elif len(inputs) > 1:
        command += [word for spec in inputs for word in ("-F", f"{spec.name}=@YOUR_FILE")]
    else:
        content_type = sample.content_type if sample else "application/json"
        file = f"@YOUR_FILE{mimetypes.guess_extension(content_type) or ''}"
        command += ["-H", f"content-type: {content_type}", "--data-binary", file]
    return shlex.join(command)
