"""The list of steps. As a program, it runs one of them and prints its outcome. Usage: steps NAME SETUP_JSON"""

from __future__ import annotations

import json
import signal
import sys
import traceback
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from slurm_gpuhealth.config.load import load
from slurm_gpuhealth.model.deadline import Deadline
from tests.gpu.outcome import Context, Outcome, Stop, Verdict


class Step(NamedTuple):
    name: str
    module: str
    function: str
    seconds: float  # its share of the time. It also gets whatever the steps before it have left
    loads_gpu: bool = False


# The memory test is the longest, so it comes late. The XID comes after it, so that it disturbs no other load.
STEPS = (
    Step("selftest", "commands", "selftest", 45),
    Step("check", "commands", "check", 20),
    Step("prolog", "prolog", "prolog", 30),
    Step("probe", "probe", "clean", 90, loads_gpu=True),
    Step("bit-flip", "probe", "with_flipped_bits", 50, loads_gpu=True),
    Step("step-timer", "step_timer", "step_timer", 35, loads_gpu=True),
    Step("cuda-memory", "memory", "memory", 100, loads_gpu=True),
    Step("xid", "xid", "application_xid", 55, loads_gpu=True),
    Step("check-again", "commands", "check", 15),
)


def _outcome(step: Step, context: Context) -> Outcome:
    try:
        function: Callable[[Context], Outcome] = getattr(import_module(f"tests.gpu.{step.module}"), step.function)
        return function(context)
    except Stop as stop:
        return stop.outcome
    except Exception as error:
        return Outcome(Verdict.FAILED, f"the step crashed: {error!r}", log=traceback.format_exc())


def main(name: str, setup: str) -> None:
    # An exception lets gpuhc kill the programs that it has started, which are in sessions of their own.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    given = json.loads(setup)
    file = Path(given["config"])
    context = Context(load(str(file)), file.parent, Deadline(given["deadline"]), given["gpu"], given["idle_wait"])
    step = next(step for step in STEPS if step.name == name)
    print(json.dumps(_outcome(step, context)._asdict()))


if __name__ == "__main__":
    main(*sys.argv[1:])
