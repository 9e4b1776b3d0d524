"""Warnings from inside a training process, which must neither raise nor repeat."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import sys

_KEEPER = "kept"
_claims: dict[str, socket.socket | None] = {}


def warn_once(topic: str, message: str) -> None:
    """Print one line to standard error, unless a process of this launch has already covered the topic."""
    if topic in _claims or not claim(topic):
        return
    _leave_with_the_launcher(topic)
    # The `warnings` module is avoided because `-W error` would turn this into a crash.
    with contextlib.suppress(OSError, ValueError, AttributeError):  # standard error itself is gone
        sys.stderr.write(f"sdp-profile: warning: {message}\n")
        sys.stderr.flush()


def claim(topic: str, launch: str | None = None) -> bool:
    """Take a name in Linux's abstract socket space: a lock between ranks that works when the disk does not."""
    _claims[topic] = None  # which also gives up this process's earlier claim
    address = _address(topic, launch)
    if address is None:
        return True
    try:
        lock = _claims[topic] = socket.socket(socket.AF_UNIX)
        lock.bind(address)
    except OSError as error:
        return error.errno != errno.EADDRINUSE
    return True


def keep_warnings_claimed() -> None:
    """For the launcher. A claim would otherwise end with its process, and the next process would warn again."""
    if (address := _address(_KEEPER)) is None:
        return
    with contextlib.suppress(OSError):  # another launcher on this host keeps them
        keeper = _claims[_KEEPER] = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        keeper.bind(address)


def _leave_with_the_launcher(topic: str) -> None:
    """A socket that has been sent stays open for as long as it lies unread."""
    lock, address = _claims[topic], _address(_KEEPER)
    if lock is None or address is None:
        return
    # Where no launcher takes it, the warning may come twice.
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.setblocking(False)
        sender.connect(address)
        socket.send_fds(sender, [b"."], [lock.fileno()])


def _address(topic: str, launch: str | None = None) -> str | None:
    launch = launch or os.environ.get("SDP_PROFILE_NODE")
    if launch is None or sys.platform != "linux":
        return None
    return f"\0sdp-profile/{topic}/{launch[-40:]}"
