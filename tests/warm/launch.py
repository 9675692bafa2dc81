"""A `python` that starts warm, since importing the libraries takes longer than most tests.

A command that it runs is a real process, with the arguments, folder, variables, files, signals and exit
status that it would have had. Two things differ: the libraries are imported already, and the caller's child
is only a stand-in for it. So a test of imports or of the process tree starts cold, with `sys.executable`.
"""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

HERE = Path(__file__).parent


@contextmanager
def warm_python():
    """Yields the path of the command."""
    with tempfile.TemporaryDirectory(prefix="warm") as folder:
        address, python = f"{folder}/socket", Path(folder, "python")
        Path(folder, "real").symlink_to(sys.executable)  # A `#!` line must be short and have no spaces.
        python.write_text(f"#!{folder}/real -IS\n{(HERE / 'stand_in.py').read_text()}\nmain({address!r})\n")
        python.chmod(0o700)
        with socket.create_server(address, family=socket.AF_UNIX) as listener:
            server = subprocess.Popen(
                [sys.executable, "-P", HERE / "fork_server.py", str(listener.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[listener.fileno()],
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},  # Threads do not survive a fork.
                start_new_session=True,
            )
        with server:
            yield str(python)
