"""The worker's tests: the passive checks, a diag, the load tests, and the passive checks again."""

from __future__ import annotations

import time
from collections.abc import Sequence

from slurm_gpuhealth.checks import nvml
from slurm_gpuhealth.errors import LockBusy
from slurm_gpuhealth.files import Lock
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Basis, Finding, Remedy, Status, having, worst
from slurm_gpuhealth.model.incidents import Event
from slurm_gpuhealth.model.load import Plan
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.model.readings import GpuReading
from slurm_gpuhealth.model.runs import Step
from slurm_gpuhealth.node.health import cuda, diag, nvml_timing, passive, periodic, rack, unkillable
from slurm_gpuhealth.node.health.load import ON_MIG, Load
from slurm_gpuhealth.node.health.passive import Observation
from slurm_gpuhealth.node.incident.manager import IncidentManager
from slurm_gpuhealth.node.put_back import gpu_settings, restore
from slurm_gpuhealth.node.runtime import changes, memos
from slurm_gpuhealth.node.worker.run import ActiveRun, RunEnded
from slurm_gpuhealth.policy import faults, gate, offences, outcomes, pairs, proof, transitions
from slurm_gpuhealth.policy.proof import Proof

_PASSIVE_TIME = 90
_LINK_CHECKS = ("nvlink", "fabric", "clique", "imex")
_DIAG_LOCK_WAIT = 10 * 60


def level_of(active: ActiveRun) -> int:
    store, settings, now = active.node.store, active.node.config.recovery, time.time()
    uuids = [gpu.uuid for gpu in store.inventory()]
    past = store.closed_incidents(now - settings.probation)
    returns = [closed for incident, closed in past if offences.standing([incident], uuids)]
    on_probation = offences.is_on_probation(returns, now, settings)
    return proof.level_to_run(store.incident(), active.run.request, settings, uuids, on_probation=on_probation)


def begin_testing(active: ActiveRun, repair: Remedy | None) -> None:
    """Move the run to its tests. From here on, a fault that any process sees fails the run."""
    node = active.node
    with active.manager() as manager:
        rebooted = active.run.boot_id != node.boot_id and active.run.step.is_repair
        if not rebooted:
            manager.record(passive.observe_log(node, Deadline.after(30)))
        if active.run.request.precaution and manager.open_or_new().faults:
            raise RunEnded(outcomes.NEW_FAULT)  # a real fault needs its repair and the full tests
        node.remember(memos.COUNTERS, None)  # only what grows under test counts
        incident = transitions.testing_begun(manager.open_or_new(), repair, node.boot_id, rebooted=rebooted)
        active.begin_with(manager, incident, Step.TEST, "passive checks", repaired=repair)
        active.demand_no_hold(manager)


def wait_for_diag_lock(active: ActiveRun) -> Lock:
    for _ in active.waiting(Deadline.after(_DIAG_LOCK_WAIT)):
        try:
            return active.node.lock("diag")
        except LockBusy:
            active.store(detail="waiting for another diag to end")
    raise RunEnded(outcomes.unproven(diag.ANOTHER_RUNNING.summary))


def demand_no_fault(manager: IncidentManager, findings: Sequence[Finding]) -> None:
    if manager.incident and manager.incident.recent:
        raise RunEnded(outcomes.failed(manager.incident, [f for f in findings if f.status is not Status.FAILURE]))


def _demand_pass(active: ActiveRun, seen: Observation) -> None:
    with active.manager() as manager:
        manager.record(seen)
        demand_no_fault(manager, seen.findings)
    active.check_interruption()
    if unknowns := having(Status.UNKNOWN, seen.findings):
        raise RunEnded(outcomes.unproven(unknowns[0].described, seen.findings))


def _observe(active: ActiveRun, last: bool) -> Observation:
    """Run every check that the hooks run, so that a node does not return only to be drained again."""
    node = active.node
    seen = passive.observe(node, Deadline.after(max(_PASSIVE_TIME, nvml_timing.time_to_judge(node))), "deep")
    incident = node.store.incident()
    blamed = {name for fault in (incident.faults if incident else ()) for name in (fault.check, fault.tag)}
    checks = [check for check in node.config.checks if "healthcheck" in check.hooks or check.name in blamed]
    more = periodic.host_checks(node, Deadline.after(_PASSIVE_TIME))
    more += rack.imex_check(node, seen.gpus, (), Deadline.after(_PASSIVE_TIME))
    more += unkillable.findings() if faults.UNKILLABLE in blamed else []
    more += periodic.site(node, checks, Deadline.after(2 * sum(check.deadline for check in checks)))
    # Just after a repair, DCGM still has its samples from before.
    if last and not having(Status.FAILURE, seen.findings):
        more += periodic.dcgm(node, seen, Deadline.after(_PASSIVE_TIME))
    return seen.plus([proof.beyond_the_gpus(finding, blamed) for finding in more])


def passive_checks(
    active: ActiveRun, *, last: bool, links_due: Deadline | None = None, without_gpus: bool = False
) -> Observation:
    """Require the passive checks to pass. Try again while the node boots, or until its links are due."""
    node = active.node
    for _ in active.waiting():
        seen = _observe(active, last)
        if without_gpus:  # so it is no surprise that NVML shows none
            seen = seen._replace(findings=[f for f in seen.findings if not nvml.found_no_gpu(f)])
        troubles = [finding for finding in seen.findings if finding.status in (Status.FAILURE, Status.UNKNOWN)]
        sure = any(f.status is Status.FAILURE and f.basis is Basis.CONCLUSIVE for f in troubles)
        training = links_due and not links_due.expired and all(f.check in _LINK_CHECKS for f in troubles)
        if not troubles or sure or not (training or passive.is_booting(node)):
            break
        active.store(detail=f"waiting for the node to settle: {troubles[0].headline}")
    _demand_pass(active, seen)
    return seen


def _wait_for_fabric(active: ActiveRun, links_due: Deadline) -> None:
    """Wait until Fabric Manager has trained the links. An A100 has no fabric state in NVML, so CUDA is asked."""
    for _ in active.waiting(links_due):
        if not cuda.waits_for_fabric(active.node):
            return
        active.store(detail="waiting for the node to settle: the NVLink fabric is not ready")


def _demand_put_back(active: ActiveRun, seen: Observation) -> None:
    """Require that what a repair stopped or changed is back. A sweep has changed nothing, so it is exempt."""
    node, deadline = active.node, Deadline.after(restore.TIME)
    if active.run.request.precaution:
        return
    if problem := restore.start_again(node, deadline) or gpu_settings.put_back(node, seen.gpus):
        raise RunEnded(outcomes.unproven(problem))


def demand_same_boot(active: ActiveRun) -> None:
    if active.run.boot_id != active.node.boot_id:
        raise RunEnded(outcomes.unproven("the node rebooted under test", advice="find out why, then requalify again"))


def _demand_all_gpus(active: ActiveRun, seen: Observation, state: NodeState) -> None:
    node = active.node
    if not seen.gpus:
        raise RunEnded(outcomes.NO_GPU._replace(advice=f"gpuhc resume {node.name}"))
    incident, instances = node.store.incident(), {gpu.gpu.pci: len(gpu.gpu.mig_uuids) for gpu in seen.gpus}
    if incident and any(instances.get(pci) != count for pci, count in incident.mig):
        advice = "create the MIG instances again, or set recovery.after_repair"
        raise RunEnded(outcomes.unproven("its MIG layout is not as it was before the repair", advice=advice))
    # What the node has learned by itself may date from after a GPU or an instance went missing.
    devices = sum(len(gpu.gpu.mig_uuids) if gpu.mig_enabled else 1 for gpu in seen.gpus)
    if devices < state.gpus and (node.config.expect.gpus is None or devices != len(seen.gpus)):
        why = f"Slurm gives it {state.gpus} GPUs and NVML shows {devices}"
        raise RunEnded(
            outcomes.unproven(why, advice="find the missing GPU or MIG instance, or lower its Gres and set expect.gpus")
        )


def _announce(active: ActiveRun, what: str) -> None:
    active.store(Event("test", what), detail=what)


def _remark_on_level(active: ActiveRun, level: int) -> None:
    asked, owed = active.run.request.level, proof.level_owed(proof.faults_of(active.node.store.incident()))
    if asked and level > asked:
        active.remark(f"-r {level} ran in place of -r {asked}, because the fault appeared at that level", "request")
    elif level < owed:
        active.remark(f"{active.run.request.by} forced -r {level}, although the fault requires -r {owed}", "request")


def _active_tests(active: ActiveRun, lock: Lock, gpus: Sequence[GpuReading]) -> tuple[list[Finding], Proof]:
    """Return the findings, and what they prove if none of them is a failure or unknown."""
    node, level, request = active.node, level_of(active), active.run.request
    shown = Proof(len(gpus))
    if any(gpu.mig_enabled for gpu in gpus):
        _announce(active, "CUDA memory test on each MIG instance")
        return cuda.instead_of_diag(node, gpus, lambda: _overtaken(active)), shown._replace(mig=True)
    findings = cuda.start_up(node, len(gpus))
    if worst(finding.status for finding in findings) is not Status.OK:
        return findings, shown
    if level == 0:
        skipped = Finding("diag", Status.OK, "dcgmi diag was skipped, as recovery.diag_level is 0", code="skipped")
        return [*findings, skipped], shown
    _remark_on_level(active, level)
    active.start_test(level)
    _announce(active, f"dcgmi diag -r {level}")
    owed, limit = proof.diag_tests_owed(proof.faults_of(node.store.incident()), level), diag.time_limit(node, level)
    run = diag.run_diag(node, lock, level, [gpu.gpu for gpu in gpus], limit, lambda: _overtaken(active))
    findings += map(proof.under_requalification, run.findings)
    if not having(Status.FAILURE, findings) and not having(Status.UNKNOWN, findings):
        findings += diag.missing_proof(node, level, gpus, run, owed)
    return findings, shown._replace(level=level, diag_tests=owed, forced=request.force and bool(request.level))


def _plan(active: ActiveRun) -> Plan:
    node, incident = active.node, active.node.store.incident()
    found, settings = incident.faults if incident else (), node.config.load
    tests, seconds = [*settings.tests, *proof.load_tests_owed(found)], settings.duration
    if proof.showed_under_load(found):
        # The node has peers and a past only for a test of the same length.
        more, seconds, _ = node.recall(memos.BENCH_PLAN) or ((), seconds, ())
        tests = [*tests, *more] or ["probe"]
    if level_of(active) == 0 and "probe" not in tests:
        raise RunEnded(outcomes.unproven("with recovery.diag_level 0, load.tests must include the probe"))
    return Plan(tuple(dict.fromkeys(tests)), seconds)


def _load_tests(active: ActiveRun, lock: Lock, gpus: Sequence[GpuReading], plan: Plan) -> tuple[Load, Observation]:
    load = Load(active.node, lock, gpus, plan, lambda: _overtaken(active), lambda what: _announce(active, what))
    if not plan.tests:
        return load, Observation(())
    incident = active.node.store.incident()
    if any(gpu.mig_enabled for gpu in gpus) and incident and proof.showed_under_load(incident.faults):
        raise RunEnded(
            outcomes.unproven(f"a load test drained it, and {ON_MIG}", advice="turn MIG off, then requalify")
        )
    active.start_test(load_tests=() if any(gpu.mig_enabled for gpu in gpus) else plan.tests)
    load.measure()
    return load, load.conclude()


def _demand_tests_passed(active: ActiveRun, seen: Observation) -> None:
    if active.yielded and not having(Status.FAILURE, seen.findings):
        raise RunEnded(active.yielded)
    _demand_pass(active, seen)


def _test_gpus(active: ActiveRun) -> None:
    plan = _plan(active)
    with wait_for_diag_lock(active) as lock:
        active.wait_until_empty()
        active.store(detail="passive checks")
        is_changed = active.run.repaired or changes.of_run(active.node, active.run.id)
        links_due = Deadline.after(active.node.config.recovery.link_wait) if is_changed else None
        before = passive_checks(active, last=False, links_due=links_due)
        _demand_put_back(active, before)
        if links_due:
            _wait_for_fabric(active, links_due)
        _demand_all_gpus(active, before, active.wait_until_empty()[1])
        findings, shown = _active_tests(active, lock, before.gpus)
        _demand_tests_passed(active, Observation(findings))
        load, loaded = _load_tests(active, lock, before.gpus, plan)
    _demand_tests_passed(active, loaded)
    active.store(detail="passive checks again")
    after = passive_checks(active, last=True)
    if [gpu.gpu for gpu in after.gpus] != [gpu.gpu for gpu in before.gpus]:
        raise RunEnded(outcomes.unproven("its GPUs changed under test"))
    findings += [*loaded.findings, *(f for f in after.findings if f.code != "skipped")]
    _store_proof(active, findings, shown._replace(load_tests=() if shown.mig else plan.tests))
    load.keep()
    active.tested_gpus = True
    active.node.remember(memos.BENCH_PLAN, None)


def _test_host(active: ActiveRun, *, without_gpus: bool) -> None:
    """Repeat the checks that drained the node, where no test of the GPUs is owed or there is none to test."""
    active.store(detail="passive checks")
    seen = passive_checks(active, last=True, without_gpus=without_gpus)
    _demand_put_back(active, seen)
    skipped = Finding("diag", Status.OK, "the GPUs were not tested, because no fault required it", code="skipped")
    findings = [*(f for f in seen.findings if f.code != "skipped"), *([] if without_gpus else [skipped])]
    _store_proof(active, findings, Proof(has_no_gpus=without_gpus))


def test(active: ActiveRun) -> None:
    node, request = active.node, active.run.request
    demand_same_boot(active)
    incident, state = active.look()
    if pairs.owes_a_test(incident):
        raise RunEnded(outcomes.no_pair_test(node.name))
    if fault := proof.owes_a_reboot(incident, node.boot_id):
        advice = f"reboot it and requalify again, or fix it by hand and run gpuhc resume {node.name}"
        raise RunEnded(outcomes.unproven(f"its {fault.tag} fault lasts until a reboot", advice=advice))
    without_gpus = passive.has_no_gpus(node, state)
    if without_gpus or not (request.level or proof.needs_gpu_tests(incident)):
        _test_host(active, without_gpus=without_gpus)
    else:
        _test_gpus(active)


def _overtaken(active: ActiveRun) -> bool:
    incident = active.node.store.incident()
    return bool(active.interruption() or not incident or incident.recent or active.must_give_way())


def _store_proof(active: ActiveRun, findings: Sequence[Finding], shown: Proof) -> None:
    if problem := restore.check_still_running(active.node):
        raise RunEnded(outcomes.unproven(problem))
    with active.manager() as manager:
        demand_no_fault(manager, findings)
        active.check_interruption()
        if manager.incident is None:
            raise RunEnded(outcomes.unproven("its incident is gone from the store"))
        active.demand_no_hold(manager)
        if objection := gate.why_not_proven(manager.incident, shown):
            advice = "turn MIG off, then requalify" if shown.mig else f"gpuhc resume {active.node.name}"
            raise RunEnded(outcomes.unproven(objection.why, advice=advice))
        incident = transitions.proven(manager.incident, level_of(active), resume=active.run.request.resume)
        active.begin_with(manager, incident, Step.RESUME, "passed", findings=(*active.run.findings, *findings))
