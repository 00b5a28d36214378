"""The task that `gpuhc hang` starts on each of a job's nodes, as a step of that job and as its owner.

This way root opens no file, socket or program that a user chose. The step counts against the job's memory.

Usage: step REQUEST..., where the arguments together are JSON.
"""

from __future__ import annotations

import json
import os
import signal
import sys
import traceback
from typing import Any

from slurm_gpuhealth.config.settings import Paths
from slurm_gpuhealth.hang import wire
from slurm_gpuhealth.hang.facts import Inquiry, Look


def _answer(asked: dict[str, Any], job: int, node: str) -> Look | Inquiry:
    if "seconds" in asked:
        from slurm_gpuhealth.hang.look import look

        return look(job, node, asked["seconds"], *asked["paths"].get(node, (None, Paths().sysfs)))
    from slurm_gpuhealth.hang.inquiry import inquire

    ranks = dict(asked["ranks"].get(node, ()))
    return inquire(job, ranks, with_dumps=asked["dumps"], with_ras=asked["ras_on"] == node)


def main(*request: str) -> None:
    """Always exit with 0, since a step that fails changes the job's derived exit code."""
    try:
        asked, node = json.loads("".join(request)), os.environ["SLURMD_NODENAME"]
        signal.signal(signal.SIGALRM, lambda *_: os._exit(0))
        signal.alarm(asked["limit"])
        for line in wire.lines(node, _answer(asked, int(os.environ["SLURM_JOB_ID"]), node)):
            print(line, flush=True)
    except Exception:
        traceback.print_exc()
    os._exit(0)  # a thread may be stuck


if __name__ == "__main__":
    main(*sys.argv[1:])
