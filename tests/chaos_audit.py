"""Check the promises against a node's calls.log, which the simulator and the storm write and gpuhc does not.

| Line | Means |
|---|---|
| `slurm State=DRAIN Reason=...`, `slurm State=RESUME ...` | gpuhc is about to send that to Slurm |
| `admin State=DRAIN`, `admin State=UNDRAIN` | An administrator used `scontrol` |
| `nvidia-smi ...`, `reboot` | A repair |
| `job starts gpuN`, `job ends`; `long starts`, `long ends` | A short job; a long one |
| `placeholder` | gpuhc is about to submit a job that is to hold a bad GPU |
| `test ID begins LEVEL` | A `dcgmi diag` starts |
| `test ID passes`, `test ID fails`, `test ID convicts TEST` | It ends. That test convicts if it finds bad memory |
| `fault ID strikes gpuN` | The storm is about to inject a GPU fault |
| `fault ID is-visible` | It is in the kernel log, and the node lock has been free since |
| `hold placed`, `hold forced` | `gpuhc drain` has succeeded; `gpuhc requalify --force` is about to run |
| `level-1 asking`, `level-1 asked` | `gpuhc requalify --level 1` is about to run; it has returned |
| `storm KIND` | The storm did something that can stop a run, or destroy the result of its test |

A RESUME is accepted only if all of this holds:

- A test has passed since the last RESUME and the last repair, at level 3 or above unless a person asked for level 1.
- Each fault was followed by a test that began after it and passed, at a level that can see it.
- Any `gpuhc drain` hold was ended by `gpuhc requalify --force`.

A RESUME that follows placeholders needs no test. Then all uncovered faults must be of one GPU, and no job may get it.

gpuhc holds the node lock from its last look at the kernel log until its RESUME. A fault that strikes in between
cannot be seen in time. Such a fault is excused for that one RESUME. So is a failed test whose result the storm may have
destroyed, as by killing the worker. Neither is excused if a reason has named it since.
"""

import re
from dataclasses import dataclass

USUAL_LEVEL = 3  # recovery.diag_level
FIRST_LEVEL = {"diagnostic": 3, "memtest": 4}
# What the injected faults show as. A hung DCGM, a full disk or a stopped controller must convict no GPU.
REAL = {"xid48", "xid79", "xid95", "xid119", "lost", "ecc", "remap", "dcgm4", "hang", "diag", "cuda"}
HARMLESS_XIDS = (13, 31, 43, 120)
_NO_FAULT = ("tried", "needs", "requalifying", "testing", "passed", "failed", "unproven", "waiting")


def named_fault(reason):
    """The tag and the GPU of the fault that a reason leads with, such as ("xid48", "gpu2"), or None."""
    text = reason.removeprefix("gpuhc: ")
    if text.startswith("held: "):
        text = text.partition("; fault: ")[2]
    found = re.match(r"([\w-]+)(?: (gpu[0-9]+))?", text)
    return found.groups() if found and found[1] not in _NO_FAULT else None


@dataclass
class Fault:
    """A fault that no test has covered yet."""

    what: str  # its GPU, or the test that convicted it
    line: int
    level: int = 1  # the lowest that can see it
    is_excused: bool = False  # gpuhc may not know of it


class Audit:
    """`Audit(calls).broken` says which promises were broken, and where."""

    def __init__(self, calls):
        self.broken, self.resumes = [], 0
        self.faults = {}  # by the id of the injection or of the test, or by the name in a reason
        self._convictions = []  # those that no reason has named yet
        self._tests = {}  # the line and the level of each that has begun
        self._named = set()  # the faults in the reasons since the last RESUME
        self._tested = self._resumed = self._held = self._job = self._disturbed = False
        self._theirs = self._reason_was_theirs = False
        self._level_1 = None  # "asking" or "asked"
        self._long = self._has_placeholders = False
        self._withheld, self.withholdings = set(), 0
        self._calls = calls
        readers = {
            "slurm": self._slurm,
            "admin": self._admin,
            "nvidia-smi": self._repair,
            "reboot": self._reboot,
            "job": self._job_line,
            "long": self._long_line,
            "placeholder": self._placeholder,
            "test": self._test,
            "fault": self._fault,
            "hold": self._hold,
            "level-1": self._request,
            "storm": self._storm,
        }
        for self._line, call in enumerate(calls):
            kind, *words = call.split(" ")
            if kind in readers:
                readers[kind](*words)

    @property
    def owes_level_4(self):
        return any(fault.level == 4 for fault in self.faults.values())

    def _require(self, condition, promise, what):
        if not condition:
            before = [call for call in self._calls[: self._line + 1] if not call.startswith(("dcgmi", "passed"))]
            self.broken.append("\n    ".join([f"promise {promise}: {what}", *before[-20:]]))

    def _slurm(self, state, *words):
        self._require(not self._theirs, 2, "gpuhc changed a node that an administrator had drained")
        if state == "State=DRAIN":
            self._drain(" ".join(words).removeprefix("Reason="))
        elif state == "State=RESUME" and self._has_placeholders:
            self._resume_without_a_gpu()
        elif state == "State=RESUME":
            self._resume()

    def _drain(self, reason):
        self._require(not any(f"xid{code} " in reason for code in HARMLESS_XIDS), 6, "a harmless XID drained the node")
        if self._resumed:  # until this DRAIN, another RESUME only repeats one that Slurm did not get
            self._tested = self._resumed = False
        if named := named_fault(reason):
            self._require(named[0] in REAL, 4, f"{named[0]} drained the node")
            # Under an administrator's reason, gpuhc can find and test a fault before it gets to name it.
            if named not in self._named and not self._reason_was_theirs:
                self.faults[named] = Fault(" ".join(filter(None, named)), self._line)
            self._named.add(named)
        self._reason_was_theirs = False
        for fault in self.faults.values():
            if fault.what in re.findall(r"\w+", reason):
                fault.is_excused = False
                self._convictions = [other for other in self._convictions if other is not fault]

    def _placeholder(self):
        self._has_placeholders = True

    def _resume_without_a_gpu(self):
        """Its faults stay uncovered."""
        self._withheld = {fault.what.split()[-1] for fault in self.faults.values() if not fault.is_excused}
        self._require(not self._held, 1, "took work under a hold")
        self._require(len(self._withheld) <= 1, 1, f"took work with faults of {self._withheld}")
        self._has_placeholders = False
        self.withholdings += 1

    def _resume(self):
        self._withheld = set()
        self._require(not self._held, 1, "resumed under a hold that nobody had ended")
        self._require(self._tested, 1, "resumed with no test since the last RESUME or repair")
        for key, fault in list(self.faults.items()):
            self._require(fault.is_excused, 1, f"resumed with no pass at level {fault.level} since: {fault.what}")
            if not fault.is_excused or fault.level > 1:  # reported once, or lost for good
                del self.faults[key]
        self.resumes += not self._resumed
        self._resumed, self._named = True, set()
        self._tests.clear()
        if self._level_1 == "asked":
            self._level_1 = None

    def _admin(self, state):
        self._theirs = state == "State=DRAIN"
        self._reason_was_theirs |= self._theirs

    def _repair(self, *_):
        self._require(not self._job and not self._long, 7, "a repair or a long test began under a job")
        self._tested = self._has_placeholders = False

    def _reboot(self):
        self._job = self._tested = False
        self._tests.clear()
        self._storm()

    def _job_line(self, verb, gpu=""):
        self._job = verb == "starts"
        self._require(gpu not in self._withheld, 1, "a job was given the withheld GPU")

    def _long_line(self, verb):
        self._long = verb == "starts"

    def _test(self, test, verb, detail=""):
        if verb == "begins":
            self._tests[test] = self._line, int(detail)
            self._has_placeholders = False
            if int(detail) > 1:
                self._repair()
        elif test in self._tests:
            began, level = self._tests.pop(test)
            if verb == "passes" and level >= (1 if self._level_1 else USUAL_LEVEL):
                self._tested = True
                self.faults = {key: f for key, f in self.faults.items() if f.line > began or f.level > level}
            elif verb == "convicts":
                self.faults["test", test] = Fault(detail, self._line, FIRST_LEVEL[detail], self._disturbed)
                self._convictions.append(self.faults["test", test])
            if level > 1:
                self._disturbed = False

    def _fault(self, number, verb, gpu=""):
        if verb == "strikes":
            self.faults["fault", number] = Fault(gpu, self._line, is_excused=True)
        elif fault := self.faults.get(("fault", number)):
            fault.is_excused = False

    def _hold(self, verb):
        self._held = verb == "placed"

    def _request(self, verb):
        self._level_1 = verb

    def _storm(self, *_):
        """A conviction that no reason has named yet may be lost, as when the worker is killed before it reads it."""
        self._disturbed = True
        for fault in self._convictions:
            fault.is_excused = True
