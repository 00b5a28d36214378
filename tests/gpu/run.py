"""Run each step in a process of its own under a deadline, and print the table. Usage: run WORK_DIR PYTHON OPTIONS..."""

from __future__ import annotations

import argparse
import json
import platform
import shutil
import signal
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from slurm_gpuhealth import process
from slurm_gpuhealth.config.load import find, load
from slurm_gpuhealth.errors import GpuhcError, UsageError
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.text import one_line
from tests.gpu import config
from tests.gpu.outcome import Json, Outcome, Verdict, json_lines, why_unfinished
from tests.gpu.output import Output
from tests.gpu.steps import STEPS, Step

_RESULTS = {Verdict.PASSED: ("passed", 0), Verdict.FAILED: ("failed", 2), Verdict.NOT_RUN: ("incomplete", 3)}
_CANNOT_START = 1
_TIME_TO_REPORT = 3  # a step's own deadline is this much earlier than the one at which it is stopped
_TIME_TO_STOP = 2
_IDLE_WAIT = 15  # the driver takes seconds to free a full GPU
_LOG_SIZE = 4000


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see scripts/test-gpu --help")  # argparse would exit with 2, as a failure does


def _options(argv: Sequence[str]) -> argparse.Namespace:
    names = [step.name for step in STEPS]
    parser = _Parser(add_help=False)
    parser.add_argument("--output", type=Path, default=Path("gpu-readings"))
    parser.add_argument("--gpu", type=int)
    parser.add_argument("--steps", type=lambda text: text.split(","), default=names)
    parser.add_argument("--seconds", type=int, default=sum(step.seconds for step in STEPS))
    parser.add_argument("--config")
    options = parser.parse_args(argv)
    if not set(options.steps) <= set(names):
        parser.error(f"--steps takes some of {','.join(names)}")
    if options.seconds < 1:
        parser.error("--seconds takes a whole number, from 1")
    return options


def _in_a_child(step: Step, setup: Json, deadline: Deadline) -> Outcome:
    """This process never calls the driver, so nothing can keep it past the deadline."""
    allowed = deadline.remaining
    setup = {**setup, "deadline": deadline.at - min(_TIME_TO_REPORT, allowed / 10)}
    child = process.Child([sys.executable, "-I", "-m", "tests.gpu.steps", step.name, json.dumps(setup)], tied=True)
    try:
        ended = child.wait(deadline)
    finally:
        child.signal(signal.SIGTERM)
        child.wait(Deadline.after(_TIME_TO_STOP))
        finished = child.close()
    if printed := json_lines(finished.out):
        return Outcome(**{**printed[-1], "verdict": Verdict(printed[-1]["verdict"])})
    why = why_unfinished(finished) if ended else f"did not finish in {allowed:.0f} s"
    return Outcome(Verdict.FAILED, f"the step {why}", log=finished.err)


def _saved(step: Step, outcome: Outcome, output: Output) -> Outcome:
    try:
        if outcome.readings is None or output.write_readings(step.name, outcome.readings):
            return outcome
        problem, log = "its file does not replay to the same findings", ""
    except Exception as error:  # the other steps must still run
        problem, log = f"saving its readings failed: {error!r}", traceback.format_exc()
    return outcome._replace(verdict=Verdict.FAILED, detail=f"{outcome.detail}; {problem}", log=outcome.log + log)


def _print_row(step: str, verdict: str, seconds: str, detail: str) -> None:
    print(f"{step:11}  {verdict:7}  {seconds:>7}  {one_line(detail, 600)}", flush=True)


def _run(work: Path, python: str, options: argparse.Namespace) -> int:
    site = load(find(options.config))
    output = Output(options.output, (step.name for step in STEPS), load(config.write(work, site, python)))
    scale = options.seconds / sum(step.seconds for step in STEPS if step.name in options.steps)
    # The summary is written after each step, so that an interrupted run leaves what it has.
    rows: Json = {step.name: {"verdict": Verdict.NOT_RUN, "detail": "the run was stopped"} for step in STEPS}
    end, idle_wait, result, code = time.monotonic(), 0, *_RESULTS[Verdict.NOT_RUN]
    _print_row("STEP", "VERDICT", "SECONDS", "DETAIL")
    for step in STEPS:
        began, outcome = time.monotonic(), Outcome(Verdict.NOT_RUN, "it is not in --steps")
        if step.name in options.steps:
            end += step.seconds * scale
            (folder := work / step.name).mkdir()
            setup = {"config": config.write(folder, site, python), "gpu": options.gpu, "idle_wait": idle_wait}
            outcome = _saved(step, _in_a_child(step, setup, Deadline(end)), output)
            if step.loads_gpu and outcome.verdict is not Verdict.NOT_RUN:
                idle_wait = _IDLE_WAIT
        seconds, log = round(time.monotonic() - began, 1), outcome.log[-_LOG_SIZE:]
        _print_row(step.name, outcome.verdict, f"{seconds:.1f}", outcome.detail)
        print(log, end="", file=sys.stderr, flush=True)
        rows[step.name] = {"verdict": outcome.verdict, "seconds": seconds, "detail": outcome.detail}
        rows[step.name] |= {"notes": outcome.notes, "log": log.splitlines()}
        result, code = _RESULTS[max((row["verdict"] for row in rows.values()), key=lambda verdict: verdict.rank)]
        output.write_summary({"result": result, "python": platform.python_version(), "steps": rows})
    print(f"\nResult: {result}. The readings are in {options.output}. Read them before you share them.")
    return code


def main(work: str, python: str, *argv: str) -> int:
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        return _run(Path(work), python, _options(argv))
    except GpuhcError as error:
        print(f"test-gpu: {error}", file=sys.stderr)
        return _CANNOT_START
    except KeyboardInterrupt:
        print("test-gpu: stopped", file=sys.stderr)
        return _RESULTS[Verdict.NOT_RUN][1]
    finally:
        shutil.rmtree(work, ignore_errors=True)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
