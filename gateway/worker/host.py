"""The far end of every runner: it answers the front's messages, wherever it is that it runs."""

from __future__ import annotations

import os
import re
import sys
import sysconfig
from pathlib import Path
from typing import Any

from msgspec import Struct

from carpool.handlers import jsonio
from carpool.handlers.contract import InputLimits
from carpool.handlers.errors import MissingExtra

from ..config.targets import Target
from ..errors import StartupError
from ..model.signature import Signature
from ..model.streaming import Link
from .execution import Executor
from .failures import format_error
from .loading import find_models, options_of

# An example of one of these libraries' types can go to the front as it is.
_PORTABLE = ("numpy", "pandas", "PIL", "carpool")
_INSTALLED = re.compile(r"/(site|dist)-packages/|\.pyc$")


class Open(Struct):
    """Import a target. The answer is each model's declared options, by attribute."""

    target: Target
    code: bytes | None  # A file's text as first read, so that every worker runs the same version.
    init: dict[str, Any]
    search_path: list[str]
    watch: bool = False


class Load(Struct):
    """Make one of those models ready to call. The answer is `Loaded`."""

    attribute: str
    init: dict[str, Any]


class Loaded(Struct):
    signature: Signature
    files: list[str]  # The user's files that were read on the way, if `Open.watch` asked.


class Abandon(Struct):
    """Nobody waits for the generator that is running. It has no answer, and is for the runner's `Link`."""


class Broken(Struct):
    reason: str


class Host:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._models: dict[str, Any] = {}
        self._executor: Executor | None = None
        self._opened: set[str] | None = None
        self._folders: tuple[str, ...] = ()

    def handle(self, message: Any) -> Any:
        """Anything but `Open` and `Load` is a batch of payloads."""
        if self._executor is not None:
            return self._executor.run(message, self._link)
        try:
            return self._open(message) if isinstance(message, Open) else self._load(message)
        except (StartupError, MissingExtra) as error:
            return Broken(str(error))
        except BaseException as error:
            return Broken("\n" + format_error(error))

    def _open(self, message: Open) -> dict[str, dict[str, Any]]:
        sys.path += [entry for entry in message.search_path if entry not in sys.path]
        if message.watch:
            self._opened = set()
            self._folders = (
                os.path.join(Path.cwd(), ""),
                os.path.join(Path(message.target.source).parent, ""),
            )
            sys.addaudithook(self._note_opened)
        self._models = find_models(message.target, message.code, message.init)
        return {attribute: _portable(options_of(model)) for attribute, model in self._models.items()}

    def _load(self, message: Load) -> Loaded:
        model = self._models[message.attribute]
        self._executor = Executor(model, {**options_of(model).get("init", {}), **message.init})
        return Loaded(self._executor.signature, self._users_files())

    def _note_opened(self, event: str, args: tuple[Any, ...]) -> None:
        if event != "open" or self._opened is None:
            return
        if isinstance(args[0], str | os.PathLike) and not args[2] & (os.O_WRONLY | os.O_RDWR):
            self._opened.add(os.path.abspath(os.fsdecode(args[0])))

    def _users_files(self) -> list[str]:
        opened, self._opened = self._opened, None
        if opened is None:
            return []
        modules = [module for name, module in list(sys.modules.items()) if not name.startswith("carpool")]
        opened.update(str(getattr(module, "__dict__", {}).get("__file__")) for module in modules)
        libraries = (os.path.join(sysconfig.get_path("stdlib"), ""), "/proc/", "/sys/", "/dev/")
        return sorted(
            path
            for path in opened
            if path.startswith(self._folders)
            and not path.startswith(libraries)
            and not _INSTALLED.search(path)
        )


def _portable(options: dict[str, Any]) -> dict[str, Any]:
    """Options without the user's own classes, which the front cannot import."""
    options = {name: value for name, value in options.items() if name != "init"}
    example = options.get("example")
    if not isinstance(example, bytes) and type(example).__module__.partition(".")[0] not in _PORTABLE:
        options["example"] = jsonio.loads(jsonio.dumps(example), InputLimits())
    return options
