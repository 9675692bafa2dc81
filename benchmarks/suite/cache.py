"""Environments and model files, kept outside the repository and rebuilt when their recipe changes."""

from __future__ import annotations

import hashlib
import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import Any

from .rivals import MODEL_PACKAGES, NO_TELEMETRY, PACKAGES, ROOT, SCRIPTS

HOME = Path(os.environ.get("BENCHMARKS_CACHE", "~/.cache/carpool-benchmarks")).expanduser().resolve()
ASSETS = HOME / "assets"
LOGS = HOME / "logs"


def python(environment: str) -> Path:
    return HOME / "envs" / environment / "bin/python"


def install(environment: str) -> None:
    folder = HOME / "envs" / environment
    packages = f"{PACKAGES[environment]} {MODEL_PACKAGES}".split()
    recipe = " ".join(packages)
    if environment == "carpool":
        packages += ["--editable", str(ROOT)]
        needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
        recipe += f" {ROOT} {needs}"
    if _is_fresh(folder / "recipe", recipe):
        return
    print(f"installing {environment} in {folder}", file=sys.stderr)
    _run(sys.executable, "-m", "venv", folder)
    _run(python(environment), "-m", "pip", "install", "--quiet", *packages)
    (folder / "recipe").write_text(recipe)


def make_assets(model: str) -> None:
    sources = b"".join((SCRIPTS / name).read_bytes() for name in ("make_assets.py", "shared_model.py"))
    recipe = hashlib.sha256(sources + MODEL_PACKAGES.encode()).hexdigest()
    if _is_fresh(ASSETS / f"{model}.recipe", recipe):
        return
    install("assets")
    print(f"making the files for {model} in {ASSETS}", file=sys.stderr)
    ASSETS.mkdir(parents=True, exist_ok=True)
    _run(python("assets"), SCRIPTS / "make_assets.py", model)
    (ASSETS / f"{model}.recipe").write_text(recipe)


def samples(model: str) -> tuple[list[Any], list[list[float] | None]]:
    """The items to send, and each one's right answer: None where the model refuses the item."""
    saved = json.loads((ASSETS / f"{model}.json").read_text())
    return saved["items"], saved["answers"]


def _is_fresh(stamp: Path, recipe: str) -> bool:
    return stamp.is_file() and stamp.read_text() == recipe


def _run(*command: str | Path) -> None:
    env = {**os.environ, **NO_TELEMETRY, "ASSETS": str(ASSETS), "MODEL": "rowsum"}
    if subprocess.run(command, env=env).returncode:
        raise SystemExit(f"this command failed: {' '.join(map(str, command))}")
