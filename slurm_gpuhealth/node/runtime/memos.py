"""The small facts that a node keeps in its store, each with its stored name, its type, and its value when unset.

The names and shapes are a stored format. Values pass through JSON, so a tuple comes back as a list.

Keep new facts here, and not in the JSON of an Incident, Run or Request. Release 0.1 cannot read a new field of those,
after a rollback or on a head node.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

from slurm_gpuhealth.store.store import Store

T = TypeVar("T")
Json = dict[str, Any]
Entries = dict[str, object]


class Memo(Generic[T]):
    def __init__(self, name: str, unset: T) -> None:
        self.name, self._unset = name, unset

    def read(self, store: Store) -> T:
        value: T | None = store.memo(self.name)
        return self._unset if value is None else value

    def entry(self, value: T | None) -> Entries:
        """Return an entry for `Node.commit`, which stores all its entries in one transaction. None unsets the memo."""
        return {self.name: value}


# The hardware.
INVENTORY: Memo[Sequence[Json]] = Memo("inventory", ())
REMOVED_GPUS: Memo[Sequence[Json]] = Memo("removed_gpus", ())  # as they were last known, oldest first
FAULT_COUNTERS: Memo[Json] = Memo("fault_counters", {})  # each GPU's counters at its last fault, by UUID
LEARNED: Memo[Mapping[str, float]] = Memo("learned", {})  # the links and ports to expect
COUNTERS: Memo[tuple[str, float, Mapping[str, int]]] = Memo("counters", ("", 0, {}))  # the boot, when, and the counts
VERSIONS: Memo[Json] = Memo("versions", {})
DRIVER_CHANGED: Memo[float] = Memo("driver_changed", 0)  # when
NVLINK_DOMAIN: Memo[str] = Memo("nvlink_domain", "")
PLACES: Memo[Mapping[str, Json]] = Memo("places", {})  # in the rack, by PCI address
LINK_HISTORY: Memo[Mapping[str, Mapping[str, Any]]] = Memo("link_history", {})  # as `checks.link_trend` keeps it
NVML_SECONDS: Memo[float | None] = Memo("nvml_seconds", None)
DIAG_SECONDS: Memo[float] = Memo("diag_seconds", 0)
PEER_SPEEDS: Memo[Mapping[str, Mapping[str, float]]] = Memo("peer_speeds", {})  # by profile and metric
SPEED_WARNINGS: Memo[Sequence[Json]] = Memo("speed_warnings", ())

# Findings.
STANDING: Memo[Mapping[str, list[str]]] = Memo("standing", {})  # the keys of each scope's last findings
WARNINGS: Memo[Json] = Memo("warnings", {})  # by scope and key: when each began, and the finding as it was then
PUT_OFF: Memo[tuple[str, Sequence[Json]]] = Memo("put_off", ("", ()))  # the boot, and what waits out its boot_grace
COMMENT: Memo[str] = Memo("comment", "")  # the warnings as last published
EXTRA_SHOWN: Memo[tuple[str, Mapping[str, str]]] = Memo("extra_shown", ("", {}))  # the boot, and the keys last written
NOTE: Memo[Sequence[Any]] = Memo("note", ())  # a `policy.notes.Note`
UNCLEARED: Memo[Sequence[str]] = Memo("uncleared", ())  # the faults and GPUs that an override left as they were
# Set while a dry run has a fault: to the boot whose kernel log shows it, or to "" if it is not from the log.
DRY_FAULT: Memo[str | None] = Memo("dry_fault", None)
STRIKES: Memo[Sequence[Sequence[Any]]] = Memo("strikes", ())
SIGHTINGS: Memo[str | None] = Memo("sightings", None)  # as `policy.sightings` encodes them
FAILED_JOBS: Memo[Sequence[Sequence[Any]]] = Memo("failed_jobs", ())
HUNG_JOBS: Memo[Sequence[Sequence[Any]]] = Memo("hung_jobs", ())  # those whose stalls named this node

# Stalled jobs.
EXAMINATIONS: Memo[dict[str, Sequence[Any]]] = Memo("examinations", {})  # each a `node.stalls.state.Examination`
STALLS: Memo[Mapping[str, int]] = Memo("stalls", {})  # how many this node has examined, by cause

# Times.
PAUSE: Memo[float | None] = Memo("pause", None)  # when the pause ends, or 0 once it is over
PAUSE_ENDED: Memo[float | None] = Memo("pause_ended", None)
ASKED_SLURM: Memo[tuple[str, float]] = Memo("asked_slurm", ("", 0))  # the boot, and when
SLURM_MISSED: Memo[tuple[int, float]] = Memo("slurm_missed", (0, 0))  # calls in a row with no answer, and the last
IN_SERVICE: Memo[tuple[str, float, float]] = Memo("in_service", ("", 0, 0))  # the boot, since when, and when last seen
NO_PLACE: Memo[Sequence[Any]] = Memo("no_place", ())  # the fleet limit's last refusal, and when to try again
SWEEP_REFUSED: Memo[int] = Memo("sweep_refused", 0)  # tries in a row at which the sweep could not start
SWEEP_DUE: Memo[float | None] = Memo("sweep", None)
SWEEP_NOT_BEFORE: Memo[float] = Memo("sweep_not_before", 0)
GAP_JOB: Memo[Json] = Memo("gap_job", {})  # a `policy.gaps.GapJob`
SUSPECT_TESTED: Memo[float] = Memo("suspect_tested", 0)

# Spares.
REPLACEMENTS: Memo[Sequence[str]] = Memo("replacements", ())  # the last reservations that this node made for jobs
IS_SPARE: Memo[bool] = Memo("is_spare", False)  # whether the pool had this node when it last looked

# Holds.
HOLDERS: Memo[Mapping[str, str]] = Memo("holders", {})  # who placed each hold, by its text

# Incidents and runs. Each value is, or begins with, the id of the incident or run that it is about.
REFUSED_JOBS: Memo[tuple[str, Sequence[int]]] = Memo("refused_jobs", ("", ()))
HOLDS_SHOWN: Memo[tuple[str, Sequence[str]]] = Memo("holds_shown", ("", ()))
CANCELLED: Memo[str] = Memo("cancelled", "")
SITE_REPAIR: Memo[str] = Memo("site_repair", "")  # the run that has started recovery.repair_command
LATEST_CHANGE: Memo[str] = Memo("latest_change", "")  # the id of what `gpuhc maintain` last asked for
ERRAND: Memo[tuple[str, Any]] = Memo("errand", ("", None))
ERRAND_ANSWER: Memo[tuple[str, Any]] = Memo("errand_answer", ("", None))
HEAD_HEARD: Memo[tuple[str, Any]] = Memo("head_heard", ("", None))

# A withheld GPU.
WITHHOLDING: Memo[Json | None] = Memo("withholding", None)  # the last `policy.isolation.Withholding`
SAVED_BEFORE: Memo[float] = Memo("saved_before", 0)  # the GPU-seconds that those before it saved

# Repairs and tests.
# The load test plan of the bench that drained the node, which its requalification repeats.
BENCH_PLAN: Memo[tuple[Sequence[str], float, Sequence[str]] | None] = Memo("convicted_by", None)
GPU_SETTINGS: Memo[Mapping[str, Mapping[str, float]]] = Memo("gpu_settings", {})  # as last read, by UUID
GPU_SETTINGS_OWED: Memo[Mapping[str, Mapping[str, float]]] = Memo("gpu_settings_owed", {})
STOPPED_SERVICES: Memo[Sequence[str]] = Memo("stopped_services", ())  # in the order in which they were stopped
RESTARTED_SERVICES: Memo[Sequence[str]] = Memo("restarted_services", ())  # until they are seen to have stayed up
UNSTARTED_SERVICES: Memo[list[str]] = Memo("unstarted_services", [])  # as last reported
UNLOADED_DRM: Memo[tuple[str, Any] | None] = Memo("unloaded_drm", None)  # the boot, and the module's parameters

# How far each task has read the store, and the problem that it last reported.
# The last event handled, and what has been done for each job.
TOLD: Memo[tuple[int, Mapping[str, list[str]]]] = Memo("told", (0, {}))
CAUSES_READ: Memo[int] = Memo("causes_read", 0)  # the last event that has been compared with the other nodes' faults
CAUSES_SETTLED: Memo[int] = Memo("causes_settled", 0)  # and again, after they have had time to show theirs
RECORDS_READ: Memo[int] = Memo("records_read", 0)
RECORDS_PUBLISHED: Memo[int] = Memo("records_published", 0)
RECORDS_REMOVED: Memo[int] = Memo("records_removed", 0)
RECORD_DIR_PROBLEM: Memo[str | None] = Memo("record_dir_problem", None)
EVENT_COUNTS: Memo[Sequence[Any]] = Memo("event_counts", (0, {}, {}, {}, {}))
JOB_SECONDS: Memo[list[Any]] = Memo("job_seconds", [0, 0.0, {}])
EXPORT_PROBLEMS: Memo[Mapping[str, str]] = Memo("export_problems", {})  # by receiver
# This store's id, then those of the stores whose snapshots it has taken in. Unset until it has been restored.
PERSIST_STORES: Memo[Sequence[str]] = Memo("persist_stores", ())
PERSIST_WRITTEN: Memo[list[str]] = Memo("persist_written", [])  # the path and the header of the last snapshot
PERSIST_PROBLEM: Memo[str | None] = Memo("persist_problem", None)


def change(change_id: str) -> Memo[Json]:
    """Return the memo that records how far the node is with that change of `gpuhc maintain`."""
    return Memo(f"change {change_id}", {})


def sent_to(receiver: str) -> Memo[Json]:
    """Return the memo that records how far the events have been sent to that receiver."""
    return Memo(f"sent {receiver}", {})
