"""Model files in the shapes that people write them in."""

import asyncio
import sys

import pytest

from carpool.config.settings import load_settings
from carpool.errors import StartupError
from carpool.handlers.forms import ReplyForm
from carpool.serving.registry import Registry
from carpool.tools.session import Session
from tests.serving import write

SPAWNS = """
    import multiprocessing, carpool

    def square(n):
        return n * n

    @carpool.model
    def m(numbers):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.map(square, numbers)
"""
SAVED_AS_A_SCRIPT = """
    import pickle, sys, carpool

    class Scale:
        factor = 3

    SAVED = pickle.loads(b"c__main__\\nScale\\n)R.")  # What pickling Scale() in a script gives.
    assert sys.stdin.read() == ""
    sys.stdout.close()

    @carpool.model
    def m(numbers):
        return [n * SAVED.factor for n in numbers]

    if __name__ == "__main__":
        raise SystemExit("training again")
"""
IN_A_PACKAGE = """
    import carpool, beside
    from ..shared import THREE
    from . import beside as again

    @carpool.model
    def m(numbers):
        return [n * THREE + beside.ZERO + again.ZERO for n in numbers]
"""
NAMED_LIKE_A_LIBRARY = """
    import calendar, carpool

    @carpool.model
    def m(numbers):
        return [n + calendar.SUNDAY for n in numbers]
"""
SHAPES = {
    "spawns, with a dash in its name": {"my-model.py": SPAWNS},
    "unpickles its own class, reads stdin and closes stdout": {"model.py": SAVED_AS_A_SCRIPT},
    "in a package": {
        "shop/ml/model.py": IN_A_PACKAGE,
        "shop/ml/beside.py": "ZERO = 0",
        "shop/ml/__init__.py": "",
        "shop/shared.py": "THREE = 3",
        "shop/__init__.py": "",
    },
    "named like a library": {"calendar.py": NAMED_LIKE_A_LIBRARY},
}


def answers(target, value=3, in_process=False):
    """What each of the target's models makes of one item."""

    async def ask():
        registry = Registry(load_settings([target], {}), in_process)
        try:
            await registry.start()
            return {model.name: await answer(registry, model) for model in registry}
        finally:
            await registry.stop()

    async def answer(registry, model):
        decoded = model.description.decoder.from_value(value, model.description.hints)
        return (await Session(registry, model, ()).submit(decoded, ReplyForm())).result

    return asyncio.run(ask())


@pytest.mark.parametrize("files", SHAPES.values(), ids=SHAPES)
def test_a_file_is_served_as_python_would_run_it(tmp_path, files):
    first, *_ = [write(tmp_path, name, source) for name, source in files.items()]
    assert answers(first) == {"m": b"9"}


@pytest.fixture
def here(monkeypatch, tmp_path):
    """Runs a file's models on threads, which is quicker, and forgets its import afterwards."""
    monkeypatch.setattr(sys, "path", sys.path[:])

    def serve(source, attribute=""):
        path = write(tmp_path, "shapes.py", source)
        try:
            return answers(f"{path}{attribute}", in_process=True)
        finally:
            sys.modules.pop("shapes", None)

    return serve


def test_whatever_can_be_called_can_be_marked(here):
    source = """
    from __future__ import annotations
    import functools, typing, carpool
    if typing.TYPE_CHECKING:
        from nowhere import Result

    class Module:  # As torch has it.
        def __call__(self, *args, **kwargs):
            return self.forward(*args, **kwargs)

    @carpool.model
    class Net(Module):
        factor = 2

        def forward(self, numbers: "list[int]", *, more: int = 0) -> Result:
            return [n * self.factor + more for n in numbers]

    def add(numbers: list[int], *, step: int):
        return [n + step for n in numbers]

    def logged(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs)
        return wrapper

    @carpool.model
    @logged
    def wrapped(numbers: list[int]):
        yield ["a"] * len(numbers)
        yield ["b"] * len(numbers)

    instance = carpool.model(name="instance")(Net())
    method = carpool.model(name="method")(Net().forward)
    partial = carpool.model(name="partial")(functools.partial(add, step=1))
    once = carpool.model(name="once")(lambda numbers: numbers)
    twice = carpool.model(name="twice")(once)
    again = carpool.model(name="again")(Net)
    """
    doubled = dict.fromkeys(["net", "instance", "method", "again"], b"6")
    assert here(source) == {**doubled, "partial": b"4", "once": b"3", "twice": b"3", "wrapped": b'"ab"'}
    assert here(source, ":instance.forward") == {"forward": b"6"}


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import nowhere", "No module named 'nowhere'"),
        (
            "@carpool.model\nclass M:\n def __init__(self): 1 / 0\n def __call__(self, x): ...",
            "line 4, in __init__",
        ),
        ("x = 1", "put @carpool.model on one"),
        ("if __name__ == '__main__':\n @carpool.model\n def m(x): ...", "outside `if __name__"),
        ("@carpool.model(max_batchsize=2)\ndef m(x): ...", "'max_batch_size'"),
        ("@carpool.model\ndef metrics(x): ...", "is a route of the server"),
        ("@carpool.model(example=1)\ndef m(x): return []", "fails on its own example"),
        (
            "@carpool.model\ndef m(x: 'list[Missing]'): ...",
            "'Missing' is not defined; import that at the top",
        ),
        (
            "T = type('T', (), {'__module__': 'torch'})\n@carpool.model\ndef m(x: T): ...",
            r"x = torch.tensor\(x\)",
        ),
    ],
)
def test_a_model_that_cannot_load_says_why(here, source, cause):
    with pytest.raises(StartupError, match=cause):
        here(f"import carpool\n{source}")


@pytest.mark.parametrize(
    ("target", "hint"),
    [
        ("model", "did you mean model.py"),
        ("modle.py", "did you mean model.py"),
        ("net.pt", "Load it in a Python"),
    ],
)
def test_a_target_that_is_nearly_right_gets_a_hint(tmp_path, target, hint):
    for name in ("model.py", "net.pt"):
        write(tmp_path, name, "")
    with pytest.raises(StartupError, match=hint):
        load_settings([target], {}, tmp_path)
