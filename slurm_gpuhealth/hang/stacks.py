"""Read a rank's Python stack with py-spy. With kernel.yama.ptrace_scope=1, the job's owner is not allowed to."""

from __future__ import annotations

import json
import os
import sys
from contextlib import suppress

from slurm_gpuhealth import process
from slurm_gpuhealth.errors import ProgramError
from slurm_gpuhealth.hang.processes import Local
from slurm_gpuhealth.hang.recorder import MALFORMED
from slurm_gpuhealth.model.deadline import Deadline

_DEPTH = 6


def parse(output: str) -> tuple[str, ...]:
    """Return the innermost calls of the main thread, from `py-spy dump --json`."""
    with suppress(*MALFORMED):
        threads = json.loads(output)
        # The threads are listed newest first.
        main = next((thread for thread in threads if thread.get("thread_name") == "MainThread"), threads[-1])
        return tuple(f"{f['name']} ({f['short_filename']}:{f['line']})"[:200] for f in main["frames"][:_DEPTH])
    return ()


def read(rank: Local, deadline: Deadline) -> tuple[str, ...]:
    """Return nothing if py-spy is not installed, or may not read the process. It may be in the job's own PATH."""
    places = [os.path.dirname(sys.executable), *filter(os.path.isabs, rank.env.get("PATH", "").split(":"))]
    try:
        # Without --nonblocking it pauses the rank, and fails on one that is stopped.
        argv = [process.find_program("py-spy", also=places), "dump", "--json", "--nonblocking", f"--pid={rank.pid}"]
        return parse(process.run(argv, deadline).out)
    except ProgramError:
        return ()
