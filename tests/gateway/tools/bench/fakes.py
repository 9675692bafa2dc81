"""Small servers whose every reply a test decides, and a way to run `carpool bench` against them."""

import json
import socketserver
import threading
from contextlib import contextmanager, suppress
from http.client import parse_headers
from pathlib import Path
from types import SimpleNamespace

import typer
from typer.testing import CliRunner

from carpool.cli.bench import bench

SAVED = Path(__file__).with_name("format_1.json")


def reply(value, status=200, **headers):
    body = value if isinstance(value, bytes) else json.dumps(value).encode()
    lines = "".join(f"{name.replace('_', '-')}: {text}\r\n" for name, text in headers.items())
    return f"HTTP/1.1 {status} X\r\ncontent-length: {len(body)}\r\n{lines}\r\n".encode() + body


@contextmanager
def fake_server(answer, pages=None):
    """`answer(request)` gives the raw bytes to send for a POST; None, or `connection: close`, hangs up."""
    posts, lock = [], threading.Lock()

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            with suppress(ConnectionError):
                while line := self.rfile.readline():
                    method, path, _ = line.decode().split()
                    headers = parse_headers(self.rfile)
                    body = self.rfile.read(int(headers["content-length"]))
                    if method == "GET":
                        raw = reply(pages[path]) if path in (pages or {}) else reply("no", 404)
                    else:
                        with lock:
                            request = SimpleNamespace(
                                number=len(posts), path=path, headers=headers, body=body
                            )
                            posts.append(request)
                        raw = answer(request)
                    self.wfile.write(raw or b"")
                    if raw is None or b"connection: close" in raw:
                        return

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads = True
        request_queue_size = 512

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_address[1]}", posts=posts)
        finally:
            server.shutdown()


def echo(request):
    return reply(request.body)


def run_bench(*words, folder=None):
    """With a folder, the saved results come back as `.saved`, and the first run of them as `.run`."""
    app = typer.Typer()
    app.command()(bench)
    extra = ["--json", folder / "saved.json"] if folder else []
    result = CliRunner().invoke(app, [str(word) for word in (*words, *extra)], catch_exceptions=False)
    if folder:
        assert (folder / "saved.json").exists(), result.output
        result.saved = json.loads((folder / "saved.json").read_text())
        result.run = result.saved["series"][0]["runs"][0]
    return result


def briefly(url, *words, folder=None):
    return run_bench(url, "-c", "2", "--duration", "0.1", *words, folder=folder)
