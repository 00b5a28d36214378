"""all_reduce_perf of nccl-tests. Wrong values do not say which GPU made them."""

from __future__ import annotations

import re

from slurm_gpuhealth.model.load import LoadError, LoadReport, Measure, Mishap
from slurm_gpuhealth.sources.load_tools.job import Job
from slurm_gpuhealth.sources.load_tools.parsing import MAX_GPUS, Parser, number

_START = r"# (?:nThread [0-9]+ nGpus |nccl-tests version |Collective test starting: (\w+))"
_RANK = re.compile(r"# +Rank +[0-9]+ .{0,60}? on +(\S{1,253}) device ")
_HEADER = re.compile(r"# +size +count +type ")
_BOUNDS = re.compile(r"# Out of bounds values *: *[0-9]+ (OK|FAILED)")
_AVERAGE = re.compile(r"# Avg bus bandwidth *: *\S+ *(FAILED)?")
_FAILURE = re.compile(r"Test (?:CUDA failure|NCCL failure|timeout) .*|Invalid number of GPUs: .*")
_ROW = re.compile(r"[0-9]{1,20} +[0-9]{1,20} +[a-z]")
# NCCL_DEBUG writes "host:pid:tid [device] ..." wherever a row has got to.
_DEBUG = re.compile(r":[0-9]{1,10}:[0-9]{1,10} \[-?[0-9]{1,3}\] ")
_GLUED_HOST = re.compile(r"(N/A)?[A-Za-z][\w.-]{0,252}\Z")
_USUAL_COLUMNS = ("size", "count", "type", "redop", "root", *("time", "algbw", "busbw", "#wrong") * 2)


class AllReduce(Parser):
    test, name = "all_reduce", "all_reduce_perf"
    signs = (
        rf"{_START}|{_RANK.pattern}|{_HEADER.pattern}|{_BOUNDS.pattern}"
        r"|\S{1,253}: Test (?:CUDA failure|NCCL failure|timeout) |Invalid number of GPUs: [0-9]+ requested"
    )

    def __init__(self, metric: str = "all_reduce.bus") -> None:
        super().__init__()
        self._metric = metric
        self._begun = self._checked = False
        self._is_all_reduce = True  # the other programs of nccl-tests print the same table
        self._ranks = 0
        self._hosts: set[str] = set()
        self._columns: tuple[str, ...] = _USUAL_COLUMNS
        self._row: list[str] = []
        self._largest: tuple[int, float] | None = None  # size and bus bandwidth
        self._footer: set[str] = set()
        self._errors: dict[Mishap, LoadError] = {}

    def is_of_next_run(self, line: str) -> bool:
        return self._begun and bool(re.match(_START, line))

    def _without_debug(self, line: str) -> str:
        if not (debug := _DEBUG.search(line)):
            return line
        head = line[: debug.start()][:1000]
        host = max((host for host in self._hosts if head.endswith(host)), key=len, default="")
        return head.removesuffix(host) if host else _GLUED_HOST.sub(r"\1", head)

    def _line(self, line: str) -> None:
        if failure := _FAILURE.search(line):
            self._complain(failure[0])
            return
        line = self._without_debug(line)
        if line.startswith("#"):
            self._comment(line)
            return
        words = line[:1000].split()
        if _ROW.match(line):
            self._row = words
        elif self._row and words and number(words[0]) is not None:
            self._row += words
        if self._columns[3:4] == ("redop",) and len(self._row) > 3 and not self._row[3].isalpha():
            self._row.insert(3, "none")  # old releases leave it blank for a collective that reduces nothing
        if len(self._row) >= len(self._columns):
            self._take_row()

    def _comment(self, line: str) -> None:
        if found := re.match(_START, line):
            self._begun = self._begun or "nThread" in line
            self._is_all_reduce &= (found[1] or "all_reduce").startswith("all_reduce")
        elif found := _RANK.match(line):
            self._ranks += 1
            if len(self._hosts) < MAX_GPUS:
                self._hosts.add(found[1])
        elif _HEADER.match(line):
            self._columns = tuple(line[1:1000].split())
        elif found := _BOUNDS.match(line):
            self._footer.add("bounds")
            if found[1] == "FAILED":
                self._note_wrong(line)
        elif found := _AVERAGE.match(line):
            self._footer.add("average")
            if found[1]:
                text = "the all-reduce is slower than NCCL_TESTS_MIN_BW"
                self._errors[Mishap.SLOW] = LoadError(Mishap.SLOW, text, None, line[:300])

    def _note_wrong(self, line: str) -> None:
        self._errors.setdefault(
            Mishap.WRONG, LoadError(Mishap.WRONG, "wrong values in an all-reduce", None, line[:300])
        )

    def _take_row(self) -> None:
        row, self._row = self._row, []
        cells = [(column, number(word)) for column, word in zip(self._columns, row, strict=False)]
        # Before 2.13 the column is "error", a rounding distance that only the footer judges.
        self._checked |= any(column in ("#wrong", "error") and value is not None for column, value in cells)
        if any(column == "#wrong" and value for column, value in cells):
            self._note_wrong(" ".join(row))
        self._is_all_reduce &= "redop" in self._columns and row[3:4] != ["none"]
        if speeds := [value for column, value in cells if column == "busbw" and value is not None]:
            # The average of the footer is dragged down by the small sizes.
            self._largest = max(self._largest or (0, 0.0), (int(row[0]), sum(speeds) / len(speeds)))

    def _problem(self, gpus: int | None) -> str:
        if len(self._footer) < 2:
            return "did not finish"
        if not self._largest or (gpus and gpus > 1 and not self._largest[1]):
            return "shows no measurement"
        return self._miscount(self._ranks, gpus)

    def report(self, gpus: int | None = None) -> LoadReport:
        speed = self._largest[1] if self._largest and self._is_all_reduce else 0
        skipped = []
        if self._ranks == 1:
            skipped.append("the speed of an all-reduce was skipped: it needs two GPUs")
        if self._largest and not self._checked:
            skipped.append("the check of the values was skipped: it was turned off")
        measures = [Measure(self._metric, speed)] if speed else []
        return self._report(self._problem(gpus), measures, self._errors.values(), skipped)


def parse(text: str, gpus: int | None = None) -> LoadReport:
    return AllReduce().read(text, gpus)


def _why_no_nvls(job: Job) -> str:
    # NVML gives a fabric state only for Hopper and later behind an NVSwitch, which is what NVLS needs.
    if not all(gpu.fabric and gpu.fabric.state and gpu.nvlinks for gpu in job.gpus):
        return "it needs Hopper or later with NVSwitch"
    if len(job.gpus) < 3:
        return "it needs three GPUs"  # only recent releases of NCCL use it for two
    return "load.env turns it off" if "NCCL_NVLS_ENABLE=0" in job.config.load.env else ""


def run(job: Job) -> LoadReport:
    args = ["-b", "256M", "-e", "1G", "-f", "2", "-g", str(len(job.gpus)), "-n", "20", "-w", "5", "-c", "1"]
    # Without its warnings NCCL says only "unhandled cuda error", whatever the cause.
    env = {} if any(setting.startswith("NCCL_DEBUG=") for setting in job.config.load.env) else {"NCCL_DEBUG": "WARN"}
    plain = job.run(AllReduce(), args, job.seconds, {**env, "NCCL_NVLS_ENABLE": "0"})
    if why := _why_no_nvls(job):
        return plain._replace(skipped=(*plain.skipped, f"NVLS was skipped: {why}"))
    if plain.problem or plain.errors:
        return plain
    forced = {**env, "NCCL_NVLS_ENABLE": "1", "NCCL_ALGO": "NVLS"}
    nvls = job.run(AllReduce("all_reduce.nvls"), args, job.seconds, forced)
    return plain._replace(
        problem=nvls.problem and f"with NVLS, {nvls.problem}",
        measures=plain.measures + nvls.measures,
        errors=tuple(error._replace(text=f"{error.text} with NVLS") for error in nvls.errors),
        output=f"{plain.output}\n{nvls.output}",
    )
