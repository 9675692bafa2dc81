"""Run in place of `python`: has the fork server run the command, passes signals on, and ends as it ends.

It starts for every process, so it imports only what is built in or compiled.
"""

import _signal
import _socket
import marshal
import posix
import sys


def is_open(descriptor):
    try:
        return bool(posix.fstat(descriptor))
    except OSError:  # The one that listed them.
        return False


def read_number(link):
    return int(link.recv(16, _socket.MSG_WAITALL))


def main(address):
    descriptors = [int(name) for name in posix.listdir("/dev/fd") if is_open(int(name))]
    link = _socket.socket(_socket.AF_UNIX)
    link.connect(address)
    rights = b"".join(descriptor.to_bytes(4, sys.byteorder) for descriptor in descriptors)
    link.sendmsg([b"!"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)])
    link.sendall(marshal.dumps((sys.argv, posix.getcwd(), posix.environ, descriptors)))
    for descriptor in descriptors:
        posix.close(descriptor)  # Or the other ends would not see the command close them.

    pid = read_number(link)

    def pass_on(number, _):
        try:  # noqa: SIM105
            posix.kill(pid, number)
        except ProcessLookupError:
            pass

    for number in (_signal.SIGHUP, _signal.SIGINT, _signal.SIGTERM):
        _signal.signal(number, pass_on)
    status = read_number(link)
    if status < 0:
        if -status != _signal.SIGKILL:
            _signal.signal(-status, _signal.SIG_DFL)
        posix.kill(posix.getpid(), -status)
    posix._exit(status)
