"""The tests that a gap test runs: the passive checks, a diag, the load tests, and the passive checks again."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from slurm_gpuhealth.files import Lock
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Finding, Status, having, unknown
from slurm_gpuhealth.model.load import Plan
from slurm_gpuhealth.model.readings import GpuReading
from slurm_gpuhealth.node.health import cuda, diag, nvml_timing, passive
from slurm_gpuhealth.node.health.load import Load
from slurm_gpuhealth.node.health.passive import Observation
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.policy import confirmation, gaps
from slurm_gpuhealth.policy.gaps import Choice, Verdict

_PASSIVE_TIME = 90


def _observe(node: Node) -> Observation:
    gpus = {gpu.uuid for gpu in node.store.inventory()}
    seen = passive.observe(node, Deadline.after(max(_PASSIVE_TIME, nvml_timing.time_to_judge(node))))
    if not gpus or {reading.gpu.uuid for reading in seen.gpus} != gpus:
        return seen.plus([unknown("proof", "the job does not see each of the node's GPUs")])
    return seen


def _diag(node: Node, lock: Lock, level: int, gpus: Sequence[GpuReading], give_up: Callable[[], bool]) -> list[Finding]:
    def once() -> list[Finding]:
        run = diag.run_diag(node, lock, level, [gpu.gpu for gpu in gpus], diag.time_limit(node, level), give_up)
        found = list(map(gaps.as_in_a_sweep, run.findings))
        return found + diag.missing_proof(node, level, gpus, run) if _is_sound(found) else found

    first = once()
    if confirmation.is_conclusive(first) or not any(map(confirmation.needs_second_reading, first)):
        return first
    second = once()
    confirmed = confirmation.confirmed(first, second)
    if _is_sound(confirmed) and not _is_sound(second):
        return [*confirmed, unknown("diag", "a failure did not repeat, but the second diag did not pass either")]
    return confirmed


def _is_sound(findings: Sequence[Finding]) -> bool:
    return gaps.verdict(findings) is Verdict.PASSED


def run(node: Node, lock: Lock, choice: Choice, give_up: Callable[[], bool]) -> Observation:
    """Test until something does not pass, and return all that was found. `lock` includes the diag lock."""
    before = _observe(node)
    if not _is_sound(before.findings):
        return before
    found: list[Finding] = []
    if any(gpu.mig_enabled for gpu in before.gpus):
        found = cuda.instead_of_diag(node, before.gpus, give_up)
    elif choice.level:
        found = _diag(node, lock, choice.level, before.gpus, give_up)
    load = Load(node, lock, before.gpus, Plan(choice.load_tests, node.config.load.duration), give_up)
    if choice.load_tests and _is_sound(found):
        load.measure()
        # The last reading has the kernel log's lines again, with the cursor that goes with them.
        found += [finding for finding in load.conclude().findings if finding.seq is None]
    if having(Status.FAILURE, found):
        return passive.observe_log(node, Deadline.after(_PASSIVE_TIME)).plus(found)
    seen = _observe(node).plus(found)
    if choice.load_tests and _is_sound(seen.findings):
        load.keep()
    return seen
