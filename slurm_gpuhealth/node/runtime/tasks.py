"""The processes that gpuhc leaves running on a node, so that no hook waits for slow work.

`Node.start_task` starts one, and `task_main.run_task` is its main function. The locks keep their names from release to
release, so that an old process and a new one still exclude each other across an upgrade.
"""

from __future__ import annotations

from slurm_gpuhealth.model.value import NamedTuple


class Task(NamedTuple):
    name: str  # as `gpuhc uninstall` reports it
    module: str  # within slurm_gpuhealth
    role: str  # its name in the log
    lock: str | None  # held while it runs, so that there is one at a time
    needs_store: bool = False  # if so, it stops when the store cannot be written
    # Set for a task that catches up with the store: the seconds after which it is killed. While one runs, a second
    # may wait under the lock "LOCK-next", and will find whatever is stored until its turn comes. Such a task finds its
    # work in the store or in Slurm, so the next health check makes up for one that died.
    lifetime: int | None = None


WORKER = Task("worker", "node.worker", "worker", "worker", needs_store=True)
MAINTAIN = Task("maintain", "node.worker.maintain_command", "maintain", "maintain", needs_store=True)
HOOK_DIAG = Task("hook_diag", "node.hook.diag", "diag", "diag")
NVML_WAIT = Task("nvml_wait", "node.hook.nvml_wait", "nvml-wait", "nvml-wait")
WATCHER_LOOK = Task("watch.look", "node.watch.look", "watch", "watch-look")
RESTORE = Task("restore", "node.put_back.restore", "restore", None)
NOTIFY_JOBS = Task("teller", "node.jobs.notify", "teller", "teller", lifetime=600)
REPLACE = Task("replace", "node.spares.follow", "replace", "replace", lifetime=900)
POSTPROCESS_JOBS = Task("aftermath", "node.jobs.postprocess", "aftermath", "aftermath", lifetime=180)
EXPORTER = Task("exporter", "node.telemetry.exporter", "exporter", "exporter", lifetime=180)
FIND_CAUSE = Task("common_cause", "node.incident.common_cause", "cause", "cause", lifetime=180)
ISOLATE = Task("isolation", "node.isolation.withhold", "isolation", "isolation", needs_store=True, lifetime=400)
EXAMINE_STALLS = Task("stalls", "node.stalls.examine", "stalls", "stalls", needs_store=True, lifetime=900)

ALL = (
    WORKER,
    MAINTAIN,
    HOOK_DIAG,
    NVML_WAIT,
    WATCHER_LOOK,
    RESTORE,
    NOTIFY_JOBS,
    REPLACE,
    POSTPROCESS_JOBS,
    EXPORTER,
    FIND_CAUSE,
    ISOLATE,
    EXAMINE_STALLS,
)
