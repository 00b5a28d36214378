"""The child's side of a probe. It prints JSON lines, so that a hang loses only what was still to come."""

from __future__ import annotations

import json
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import Any


def say(**message: Any) -> None:
    os.write(1, f"\n{json.dumps(message | {'at': time.monotonic()})}\n".encode())


def serve(work: Callable[[list[str]], None]) -> None:
    """Run `work` under a time limit, and exit. argv has the seconds allowed, and then the probe's own arguments."""
    # The default action of SIGALRM ends a probe whose hook was killed, even inside a C call.
    signal.setitimer(signal.ITIMER_REAL, float(sys.argv[1]) + 1)
    say(started=True)
    work(sys.argv[2:])
    say(done=True)
    os._exit(0)  # a library's own clean-up can hang too


def become(user: str, uid: int, gid: int) -> None:
    """Give up root for good. Import all that is needed first, since the user may not be able to read it."""
    if os.geteuid() != uid:
        os.initgroups(user, gid)
        os.setresgid(gid, gid, gid)
        os.setresuid(uid, uid, uid)
