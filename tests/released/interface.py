"""Reads the public interface off the installed package and a running server, as plain data."""

import inspect
import json
import re

import msgspec
import typer

import carpool
from carpool.cli.main import app
from carpool.config.options import ModelOptions, ServerOptions


def parameters_of(function):
    return [
        {"name": one.name, "kind": one.kind.name, "default": None if one.default is one.empty else shown(one)}
        for one in inspect.signature(function).parameters.values()
    ]


def shown(parameter):
    return re.sub(r" at 0x\w+", "", repr(parameter.default))


def python_names():
    """The parameters of each public function, class and method. None for what is not called."""
    found = {}
    for name in carpool.__all__:
        value = getattr(carpool, name)
        found[name] = None
        if inspect.isfunction(value):
            found[name] = parameters_of(value)
        elif inspect.isclass(value):
            if not issubclass(value, Exception) or "__init__" in vars(value):
                found[name] = parameters_of(value)
            for member, attribute in inspect.getmembers(value):
                if not member.startswith("_") and not hasattr(Exception, member):
                    is_called = inspect.isfunction(attribute)
                    found[f"{name}.{member}"] = parameters_of(attribute) if is_called else None
    return found


def commands():
    root = typer.main.get_command(app)
    return {
        name: sorted(flag for one in command.params for flag in (*one.opts, *one.secondary_opts))
        for name, command in {"carpool": root, **root.commands}.items()
    }


def options():
    return json.loads(msgspec.json.encode({"model": ModelOptions(), "server": ServerOptions()}))


def metrics(server):
    """Each family's type and labels."""
    text = server.get("/metrics").text
    found = {}
    for name, kind in re.findall(r"^# TYPE (carpool_\w+) (\w+)", text, re.M):
        labels = "".join(re.findall(rf"^{name}(?:_bucket)?\{{(.*)\}}", text, re.M)[:1])
        found[name] = [kind, *sorted(re.findall(r'(\w+)="', labels))]
    return found


def reply_headers(server):
    """The names of the headers in each kind of reply, from the `saved` folder's server."""
    tensor = {"inputs": [{"name": "texts", "shape": [1], "datatype": "BYTES", "data": ["a"]}]}
    binary = {**tensor, "parameters": {"binary_data_output": True}}
    replies = {
        "native": server.post("/shout", json="a", headers={"x-request-id": "r"}),
        "native, from a page": server.post("/shout", json="a", headers={"origin": "https://shop.test"}),
        "native, streamed": server.post("/spell", json="ab"),
        "bad input": server.post("/shout", content=b"{", headers={"x-request-id": "r"}),
        "no key": server.post("/shout", json="a", headers={"x-api-key": ""}),
        "v1": server.post("/v1/models/shout:predict", json={"instances": ["a"]}),
        "v2": server.post("/v2/models/shout/infer", json=tensor),
        "v2, binary": server.post("/v2/models/shout/infer", json=binary),
        "hugging face": server.post("/models/embed", json={"inputs": "a"}),
        "openai": server.post("/v1/embeddings", json={"model": "embed", "input": "a"}),
        "mlflow": server.post("/models/shout/invocations", json={"inputs": ["a"]}),
    }
    return {kind: [reply.status_code, *sorted(reply.headers)] for kind, reply in replies.items()}
