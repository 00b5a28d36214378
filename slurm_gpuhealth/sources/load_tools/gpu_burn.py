"""gpu_burn. It exits 0 with faulty GPUs, and calls a GPU that did no work OK."""

from __future__ import annotations

import math
import os
import re
from itertools import groupby

from slurm_gpuhealth.model.load import LoadError, LoadReport, Measure, Mishap
from slurm_gpuhealth.sources.load_tools.job import Job, require_trust
from slurm_gpuhealth.sources.load_tools.parsing import MAX_GPUS, ORDINAL, Parser, listed

_LEAST_SECONDS = 30  # a GPU reports after each pass over its memory, and the first one holds the start-up
_ROUND_SECONDS = 600  # eight GPUs print about 15 kB a second, and a child's output is kept up to MAX_OUTPUT
_KERNELS = ("compare.fatbin", "compare.ptx")

_PROGRESS = r"([0-9]{1,3}\.[0-9])% +proc.d: "
_RECORD = re.compile(_PROGRESS + r"([^e]*)errors: ([^t]*)temps:")
_WORK = re.compile(r"(?<![0-9])(-?[0-9]{1,10})K?(?: \(([0-9]{1,12}|inf|-?nan) Gflop/s\))?")
_ERRORS = re.compile(r"-?[0-9]{1,10} *(?:\((WARNING|DIED)!\))?")
_TESTED = re.compile(rf"Tested {ORDINAL} GPUs:\Z")
_VERDICT = re.compile(rf"GPU {ORDINAL}: (OK|FAULTY)\Z")
_NO_START = "Couldn't init a GPU test: "
_COMPLAINT = re.compile(rf"(?:{_NO_START}|Couldn't init CUDA: |Failure during compute: |No CUDA devices).*")
_READ_ERROR = re.compile(r"read\[[0-9]+\] error -?[0-9]")  # on stderr, with no line end


class _Worker:
    """The progress of gpu_burn's worker on one GPU. Times are in percent of the run."""

    done: int = 0
    reports: int = 0
    first_speed: float = 0
    later_speeds: float = 0  # their sum
    last_at: float = 0
    longest_gap: float = 0
    died: bool = False
    mismatch: str = ""  # the first record that showed one, since each summary resets the counts

    def note(self, at: float, done: int, speed: float) -> None:
        if done > self.done:
            if self.reports:
                self.later_speeds += speed
            else:
                self.first_speed = speed
            self.longest_gap = max(self.longest_gap, at - self.last_at)
            self.done, self.last_at, self.reports = done, at, self.reports + 1

    def stalled_by(self, at: float) -> bool:
        """Whether the worker had stopped making progress by `at`.

        After some CUDA errors a worker waits for ever, and gpu_burn keeps showing its last speed.
        """
        return at - self.last_at > max(10, 3 * self.longest_gap)


class Burn(Parser):
    test = name = "gpu_burn"
    signs = (
        rf"(?:Run length not specified in the command line\. )?(?:Using compare file: |Burning for [0-9]+ sec)"
        rf"|Initialized device [0-9]+ with [0-9]+ MB|{_PROGRESS}|{_TESTED.pattern}|Couldn't init (?:a GPU test|CUDA): "
    )

    def __init__(self) -> None:
        super().__init__()
        self._workers: list[_Worker] = []
        self._at = 0.0
        self._last_record = ""
        self._tested: int | None = None
        self._verdicts: dict[int, str] = {}
        self._failed_starts = 0

    def is_of_next_run(self, line: str) -> bool:
        if _COMPLAINT.match(line):
            return False
        # On a pipe every worker repeats the first lines as it ends, so those alone show nothing.
        progress = re.match(_PROGRESS, line)
        return self._tested is not None or (progress is not None and float(progress[1]) < self._at)

    def _line(self, line: str) -> None:
        for piece in _READ_ERROR.sub("", line).split("\r"):
            if piece != self._last_record and (record := _RECORD.search(piece)):
                self._last_record = piece
                self._record(record)
            if complaint := _COMPLAINT.search(piece):
                self._failed_starts += complaint[0].startswith(_NO_START)
                self._complain(complaint[0])
            elif tested := _TESTED.match(piece):
                self._tested = int(tested[1])
            elif verdict := _VERDICT.match(piece):
                self._verdicts[int(verdict[1])] = verdict[2]

    def _record(self, record: re.Match[str]) -> None:
        work, marks = _WORK.findall(record[2]), _ERRORS.findall(record[3])
        if len(work) != len(marks) or len(work) > MAX_GPUS:
            return
        self._at = float(record[1])
        self._workers += [_Worker() for _ in work[len(self._workers) :]]
        for worker, (done, speed), mark in zip(self._workers, work, marks, strict=False):
            worker.died = worker.died or mark == "DIED" or done == "-1"
            worker.note(self._at, int(done), int(speed) / 1000 if speed.isdecimal() else 0)
            if mark == "WARNING" and not worker.died:
                worker.mismatch = worker.mismatch or record[0][:600]

    def _errors(self) -> list[LoadError]:
        """Return an error for each GPU that really computed wrong results.

        The error count of a worker that died or never started is garbage, and makes gpu_burn call its GPU FAULTY.
        """
        workers = dict(enumerate(self._workers))
        if self._failed_starts > sum(worker.died for worker in self._workers):
            return []
        wrong = {n: worker.mismatch for n, worker in workers.items() if worker.mismatch}
        for n, verdict in self._verdicts.items():
            credible = workers[n].done and not workers[n].died if n in workers else not self._complaint
            if verdict == "FAULTY" and credible:
                wrong.setdefault(n, f"GPU {n}: FAULTY")
        return [LoadError(Mishap.WRONG, "computed wrong results", n, wrong[n]) for n in sorted(wrong)]

    def _problem(self, gpus: int | None, died: list[int]) -> str:
        if died:
            return f"lost the worker on {listed(died)}"
        if not self._tested or set(self._verdicts) != set(range(self._tested)):
            return "stopped before it printed its verdicts"
        workers = self._workers + [_Worker()] * (self._tested - len(self._workers))
        if idle := [n for n, worker in enumerate(workers) if not worker.done]:
            return f"shows no work on {listed(idle)}"
        if stalled := [n for n, worker in enumerate(workers) if worker.stalled_by(self._at)]:
            return f"stalled on {listed(stalled)}"
        return self._miscount(self._tested, gpus)

    def _measures(self) -> list[Measure]:
        working = {n: w for n, w in enumerate(self._workers) if w.done and not w.died and not w.stalled_by(self._at)}
        # A first speed is too low, and so can be set only against other first ones.
        warm = all(worker.reports > 1 for worker in working.values())
        speeds = {n: w.later_speeds / (w.reports - 1) if warm else w.first_speed for n, w in working.items()}
        return [Measure("gpu_burn.flops", speed, n) for n, speed in speeds.items() if speed]

    def report(self, gpus: int | None = None) -> LoadReport:
        died = [n for n, worker in enumerate(self._workers) if worker.died]
        stopped = died[0] if len(died) == 1 else None
        return self._report(self._problem(gpus, died), self._measures(), self._errors(), stopped=stopped)


def parse(text: str, gpus: int | None = None) -> LoadReport:
    return Burn().read(text, gpus)


def thinned(line: str) -> str:
    """Shorten a long line of progress records, by dropping the older ones that show no new warning or death."""
    head, *records = line.split("\r")
    older, recent = records[:-50], records[-50:]
    changes = groupby(older, key=lambda record: (record.count("WARNING"), record.count("DIED")))
    return "\r".join([head, *(next(alike) for _, alike in changes), *recent])


def _kernel_folder(program: str) -> str:
    """Return the folder to run gpu_burn in, since it loads its kernel from the working directory.

    Its -c option does not help: "-l" or "-d" in the path acts as a flag.
    """
    home = os.path.dirname(os.path.realpath(program))
    for folder in (home, *(os.path.join(os.path.dirname(home), part, "gpu-burn") for part in ("share", "lib"))):
        if kernels := [path for name in _KERNELS if os.path.exists(path := os.path.join(folder, name))]:
            for path in kernels:
                require_trust(path)
            return folder
    return home  # a packaged build may know its own place


def run(job: Job) -> LoadReport:
    folder = _kernel_folder(job.program)
    # An old build takes a flag that it lacks for the duration. Without -stts a new one sleeps 30 s at its end.
    usage = job.start(["-h"], 60, cwd=folder).out
    flags = [word for flag in (["-tc"], ["-stts", "3"]) if re.search(rf"(?m)^{flag[0]}\s", usage) for word in flag]
    total = max(job.seconds, _LEAST_SECONDS)
    rounds = math.ceil(total / _ROUND_SECONDS)
    seconds = math.ceil(total / rounds)
    outputs = []
    for _ in range(rounds):
        report = job.run(Burn(), [*flags, str(seconds)], seconds, cwd=folder)
        outputs.append(report.output)
        if report.problem or report.errors:
            break
    return report._replace(output="\n".join(outputs))
