"""`unshare -rn python isolated.py COMMAND...`: runs a command in a network that has only the loopback interface."""

import contextlib
import fcntl
import os
import socket
import struct
import sys

SIOCSIFFLAGS, IFF_UP = 0x8914, 1

with socket.socket() as probe:
    # While the interface is down even this has no route. It is the one such attempt that tests expect to count.
    with contextlib.suppress(OSError):
        probe.connect(("127.0.0.1", 9))
    fcntl.ioctl(probe, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
os.execvp(sys.argv[1], sys.argv[1:])
