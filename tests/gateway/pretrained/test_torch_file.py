import numpy as np
import pytest

from carpool import BadInput
from carpool.errors import StartupError
from carpool.model.signature import read_signature
from carpool.pretrained.loading import model_class
from tests.serving import serving

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]
FORMATS = ["export", "trace"]


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch", reason="needs the torch extra")
    torch.manual_seed(0)
    return torch


@pytest.fixture
def saved(torch, tmp_path):
    """Always as `.pt`, so that only its content tells the format."""

    def saved(how, module, example=None, **limits):
        if not isinstance(module, torch.nn.Module):
            module = type("Net", (torch.nn.Module,), {"forward": lambda self, x, f=module: f(x)})()
        path = tmp_path / "m.pt"
        examples = (torch.rand(3, 4) if example is None else example,)
        if how == "export":
            shapes = torch.export.ShapesCollection()
            shapes[examples[0]] = {0: torch.export.Dim("rows", **limits)}
            program = torch.export.export(module.eval(), examples, dynamic_shapes=shapes)
            with path.open("wb") as file:
                torch.export.save(program, file)
        elif how == "trace":
            torch.jit.trace(module.eval(), examples, strict=False).save(path)
        else:
            torch.jit.script(module).save(path)
        return path

    return saved


def load(path, **init):
    return model_class(str(path), init)(**init)


@pytest.mark.parametrize("how", [*FORMATS, "script"])
def test_an_ordinary_network_is_batched(torch, saved, caplog, how):
    nn = torch.nn
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.AdaptiveAvgPool2d(1))
    net.extend([nn.Flatten(), nn.Linear(4, 2), nn.Softmax(1)])
    model = load(saved(how, net, torch.rand(2, 3, 8, 8)))
    x = torch.rand(5, 3, 8, 8)
    np.testing.assert_allclose(model(x.numpy())["output"], net.eval()(x).detach(), atol=1e-6)
    assert read_signature(model)[0].outputs[0].shape == (2,)
    assert "one by one" not in caplog.text


@pytest.mark.parametrize("how", FORMATS)
@pytest.mark.parametrize(
    ("forward", "is_whole"),
    [
        (lambda x: x - x.mean(0), False),
        (lambda x: x / x.max().clamp(min=1e4), False),  # No made-up row is so large.
        (lambda x: x.cumsum(0).clamp(min=1e4), False),
        (lambda x: x[x > 0.5], True),
        (lambda x: x[x.amax(1) < 1e4], True),
        (lambda x: x.sum(0), True),
    ],
)
def test_every_row_gets_its_lone_answer(torch, saved, caplog, how, forward, is_whole):
    model = load(saved(how, forward))
    assert "one by one" in caplog.text
    x = torch.tensor([[9e4, 8, 0, 0], [0, 0, 0, 0], [1, 0, 0, 0], [2e4, 0, 0, 0]])
    for row, got in zip(x, model(x.numpy())["output"], strict=True):
        alone = forward(row[None]).numpy()
        np.testing.assert_allclose(got, alone if is_whole else alone[0], strict=True)


def test_the_batch_sizes_that_an_export_allows(saved):
    model = load(saved("export", lambda x: (-x, x.sum(1)), min=3, max=4))
    for rows in (1, 9):
        x = np.arange(rows * 4, dtype="f").reshape(rows, 4)
        result = model(x)
        assert np.array_equal(result["output_0"], -x) and np.array_equal(result["output_1"], x.sum(1))


def test_a_script_that_tells_nothing_of_its_input(torch, saved):
    path = saved("script", torch.nn.Unflatten(1, (3, 5)))
    with pytest.raises(StartupError, match=r"cannot answer a row.*shapes = \{ input"):
        load(path)
    model = load(path, shapes={"input": [15]}, dtypes={"input": "int32"})
    assert model(np.ones((2, 15), "i"))["output"].shape == (2, 3, 5)


def test_an_index_out_of_range_is_bad_input(torch, saved):
    model = load(saved("script", torch.nn.Sequential(torch.nn.Embedding(10, 2))))
    with pytest.raises(BadInput, match="out of range"):
        model(np.array([[10]]))


def test_weights_alone_are_refused(torch, tmp_path):
    torch.save(torch.nn.Linear(1, 1).state_dict(), tmp_path / "m.pt")
    with pytest.raises(StartupError, match=r"holds no torch\.export or TorchScript model"):
        load(tmp_path / "m.pt")


def test_served(saved, tmp_path):
    path = saved("export", lambda x: {"kept": x[x > 0], "total": x.sum(1)}).rename(tmp_path / "net.pt2")
    with serving(tmp_path, path.name) as server:
        reply = server.post("/net", json=[[1, 2, 0, 0], [0, 0, 0, 0]])
    assert reply.json() == [{"kept": [1, 2], "total": 3}, {"kept": [], "total": 0}]
