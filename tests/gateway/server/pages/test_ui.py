import re
import time
from functools import partial

import pytest
from PIL import Image
from starlette.testclient import TestClient

from carpool.config.settings import load_settings
from carpool.server.asgi.app import SelfStartingApp
from carpool.server.pages import ui_state
from tests.gateway.browser import chromium
from tests.gateway.sidecar.rig import plain_upstream, sidecar
from tests.serving import PYTHON, ROOT, Server, serving, wait_until, write

MARKUP = "<img src=x onerror=document.title=1>"
MODELS = """
import carpool
from holding import hold

@carpool.model(example="hello", max_queue=3)
def echo(texts: list[str]):
    if "hold" in texts:
        hold()
    return texts
"""
MEDIA = """
import carpool, pandas as pd, PIL.Image

@carpool.model(example=PIL.Image.new("RGB", (3, 3)))
def flip(images: list[PIL.Image.Image]):
    return [image.rotate(180) for image in images]

@carpool.model
def total(rows: pd.DataFrame):
    return rows.sum(axis=1)

@carpool.model
def sizes(left: list[bytes], right: list[bytes]):
    return [[len(a), len(b)] for a, b in zip(left, right)]
"""
MOUNTED = """
import carpool, fastapi
app = fastapi.FastAPI()
app.mount("/ml", carpool.create_app("model.py", "media.py", api_keys=["sesame"]))
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("ui"), source=MODELS) as server:
        yield server


def state(server):
    return server.get("/_carpool/ui/state").json()["models"][0]


@pytest.mark.parametrize("path", ["/ui", "/_carpool/ui"])
def test_the_page_needs_nothing_from_elsewhere(server, path):
    reply = server.get(path)
    assert reply.headers["content-security-policy"].startswith("default-src 'none'; script-src 'sha256-")
    assert "Try a request" in reply.text
    assert not re.search(r"https?://|innerHTML", reply.text)


def test_the_state_shows_the_queue_refusals_batches_and_latency(server):
    before, call = state(server), partial(server.post, "/echo", json="a")
    held = server.later(server.post, "/echo", json="hold")
    server.gate.wait_held()
    waiting = [server.later(call) for _ in range(3)]
    server.wait_queued(3)
    started = time.monotonic()
    assert call().status_code == 503
    assert state(server)["queued"] == 3
    held_for = time.monotonic() - started
    server.gate.release()
    assert [future.result().status_code for future in (held, *waiting)] == [200] * 4
    after = state(server)
    assert after["statuses"]["200"] - before["statuses"]["200"] == 4
    assert after["statuses"]["503"] - before["statuses"].get("503", 0) == 1
    assert after["rows"] - before["rows"] == 4
    assert after["latency"] == sorted(after["latency"])
    assert after["latency"][2] > held_for
    assert after["curve"] and after["ready"]


def test_an_open_page_adds_no_work_to_a_request_and_shows_only_recent_latencies(monkeypatch):
    def latency():
        return client.get("/_carpool/ui/state").json()["models"][0]["latency"]

    app = SelfStartingApp(load_settings(["carpool.demo:shout"], {}), in_process=True)
    with TestClient(app) as client:
        assert latency() is None
        client.post("/shout", json="a")
        assert len(latency()) == 3
        assert not app.service.registry.observers
        monkeypatch.setattr(ui_state, "WINDOW_SECONDS", 0)
        assert latency() is None


def test_the_docs_list_exactly_the_metrics(server):
    served = set(re.findall(r"^# TYPE (carpool_\w+)", server.get("/metrics").text, re.MULTILINE))
    assert served == set(re.findall(r"\| `(carpool_\w+)`", (ROOT / "docs/monitoring.md").read_text()))


class Page:
    def __init__(self, browser):
        self.browser = browser

    def open(self, url, key=None):
        self.browser.get("about:blank")
        self.browser.get_log("browser")
        self.browser.get(url.replace("//", f"//anyone:{key}@") if key else url)
        wait_until(lambda: self.find("#path").get_property("value"), "the form")

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def wait_text(self, selector, pattern):
        wait_until(lambda: re.search(pattern, self.find(selector).text), f"{pattern!r} in {selector}")

    def type(self, selector, text):
        self.find(selector).clear()
        self.find(selector).send_keys(text)

    def choose(self, model):
        self.find(f"option[value={model}]").click()

    def send(self, status, reply):
        self.find("#send").click()
        self.wait_text("#reply", r"\S")
        assert reply in self.find("#reply").text
        assert self.find("#verdict").text.startswith(str(status))

    def errors(self):
        return [entry for entry in self.browser.get_log("browser") if entry["level"] == "SEVERE"]


@pytest.fixture(scope="module")
def page():
    with chromium() as browser:
        yield Page(browser)


@pytest.mark.heavy
def test_the_page_follows_the_server_and_keeps_text_as_text(page, tmp_path):
    with serving(tmp_path, source=MODELS) as server:
        page.open(f"{server.url}/ui")
        assert not page.find("#key").is_displayed()
        page.send(200, '"hello"')
        page.type("#body", f'"{MARKUP}"')
        page.send(200, MARKUP)
        page.wait_text(".totals", "2 answered")
        page.wait_text("[data-figure=p99]", r"\d")
        assert all(page.find(f"[data-chart={name}] .blue") for name in ("sizes", "cost"))
        held = server.later(server.post, "/echo", json="hold")
        server.gate.wait_held()
        waiting = [server.later(server.post, "/echo", json="a") for _ in range(4)]
        page.wait_text("[data-figure=queue]", r"^3\s*of 3")
        page.wait_text(".title .pill", "overloaded")
        server.gate.release()
        assert sorted(future.result().status_code for future in (held, *waiting)) == [200] * 4 + [503]
        page.browser.execute_cdp_cmd(
            "Emulation.setDeviceMetricsOverride",
            {"width": 340, "height": 700, "deviceScaleFactor": 1, "mobile": False},
        )
        assert page.find("html").get_property("scrollWidth") <= 340
        page.browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
        assert page.browser.title == "Carpool"
        assert not page.errors()
    page.wait_text("#state", "no answer")


@pytest.mark.heavy
def test_under_a_prefix_with_a_key_and_with_files(page, tmp_path):
    for name, source in [("model.py", MODELS), ("media.py", MEDIA), ("app.py", MOUNTED)]:
        write(tmp_path, name, source)
    Image.new("RGB", (7, 5)).save(tmp_path / "small.png")
    table = write(tmp_path, "rows.csv", "a,b\n1,2\n3,4\n")
    with Server([PYTHON, "-m", "uvicorn", "app:app", "--port=0"], tmp_path) as server:
        page.open(f"{server.wait_ready().url}/ml/ui", "sesame")
        page.choose("echo")
        page.send(401, "an API key is needed")
        page.type("#key", "sesame")
        page.send(200, '"hello"')
        page.wait_text("#models", "1 answered")  # The 401 has not cost the page its password.
        page.choose("total")
        page.find("#files input").send_keys(str(table))
        page.send(200, "[3,7]")
        page.choose("sizes")
        for name in ("left", "right"):
            page.find(f"#files [name={name}]").send_keys(str(table))
        page.send(200, "[12,12]")
        page.choose("flip")
        page.send(200, "bytes of image/")  # The sample.
        page.find("#files input").send_keys(str(tmp_path / "small.png"))
        page.send(200, "bytes of image/")
        wait_until(lambda: page.find("#reply img").get_property("naturalWidth") == 7)
        assert page.find("#metrics").get_property("href").endswith("/ml/_carpool/metrics")


@pytest.mark.heavy
def test_a_sidecars_page_shows_callers_names_as_text_and_keeps_its_key(page, tmp_path):
    with (
        plain_upstream(tmp_path) as upstream,
        sidecar(tmp_path, "--upstream", upstream.wait_ready().url, "--api-keys", "sesame") as front,
    ):
        key = {"x-carpool-key": "sesame"}
        front.post(f"/v1/models/{MARKUP}:predict", json={"instances": [1]}, headers=key).raise_for_status()
        assert front.get("/ui", headers=key).json() == {"detail": "Not Found"}  # The upstream's.
        page.open(f"{front.url}/_carpool/ui", "sesame")
        page.wait_text("#models", re.escape(MARKUP))
        page.type("#key", "sesame")
        page.type("#path", "/v1/models/echo:predict")
        page.type("#body", '{"instances": [5]}')
        page.send(200, "[5]")
        assert "sesame" not in (calls := upstream.get("/calls").text) and "Basic" not in calls
        assert "content-type" in calls
        assert page.browser.title == "Carpool"
        assert not page.errors()
