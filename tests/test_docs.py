"""The manual says what the product does."""

import re
import shlex
import subprocess

import pytest

from carpool.config.settings import all_option_types
from tests.serving import CARPOOL, PATIENCE, PYTHON, ROOT, Server, write

PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("*/README.md")])
PAGES = [page for page in PAGES if not page.parent.name.startswith(".")]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere_and_python_compiles(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
    for code in blocks(page, "python"):
        compile(code, str(page), "exec", flags=0x2000)  # Top-level await is allowed.


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []


def test_every_option_is_documented_and_no_other():
    documented = re.findall(
        r"^\| `([a-z_]+)` \| (?:`\S+`)? \|", (ROOT / "docs/configuration.md").read_text(), re.M
    )
    assert sorted(documented) == sorted(all_option_types())


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "console")], ids=lambda page: str(page.relative_to(ROOT))
)
def test_console_sessions_print_what_they_show(page, tmp_path):
    """A block whose first line is a comment with a file's name is saved as that file."""
    for code in blocks(page, "(?:python|toml|csv)"):
        if name := re.match(r"# (\S+\.\w+)\n", code):
            write(tmp_path, name[1], code)
    for session in blocks(page, "console"):
        steps = re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", session, re.M)
        assert steps
        if steps[0][0].startswith("carpool serve"):
            command = [*CARPOOL, *shlex.split(steps[0][0])[1:], "--port=0"]
            with Server(command, tmp_path) as server:
                replay(steps[1:], tmp_path, server.wait_ready().port)
        else:
            replay(steps, tmp_path, 0)


def replay(steps, folder, port):
    python = shlex.quote(PYTHON)
    preamble = (
        f'carpool() {{ {python} -m carpool "$@"; }}; python() {{ {python} "$@"; }}; export no_proxy="*"\n'
    )
    for script in folder.glob("*.py"):
        script.write_text(re.sub(r"(localhost|127\.0\.0\.1):\d+", f"127.0.0.1:{port}", script.read_text()))
    for command, shown in steps:
        command = command.replace("localhost:8000", f"127.0.0.1:{port}")
        ran = subprocess.run(
            ["bash", "-c", preamble + command], cwd=folder, capture_output=True, text=True, timeout=PATIENCE
        )
        # "..." stands for whatever varies from run to run.
        pattern = ".*".join(re.escape(" ".join(part.split())) for part in shown.split("..."))
        assert re.fullmatch(pattern, " ".join(ran.stdout.split())), (command, ran.stdout, ran.stderr)
