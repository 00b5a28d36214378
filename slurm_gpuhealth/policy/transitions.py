"""Every change to an incident, each as a pure function named for what has happened.

| Phase  | Jobs     | Leaves it                                                                      |
|--------|----------|--------------------------------------------------------------------------------|
| OPEN   | refused  | `proven`; `closed`, by an override or after a sweep that gave way              |
| PROVEN | admitted | `closed` after RESUME; back to OPEN by a fault, a hold or a run that ends badly |
| PASSED | admitted | `closed` once a person resumes it; back to OPEN by a fault, a hold or a request |
| CLOSED |          | nothing                                                                        |

`gate` says when `proven` and `closed` may happen.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from slurm_gpuhealth.config.settings import Recovery
from slurm_gpuhealth.model.findings import Basis, ClearedBy, Finding, Remedy
from slurm_gpuhealth.model.incidents import Incident, Phase, Stage, UnderTest
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.model.runs import Outcome, Request, Result, Run, RunKind, Step
from slurm_gpuhealth.policy import faults, holds, offences, outcomes, pairs, proof, reasons
from slurm_gpuhealth.policy.holds import Hold, Kind
from slurm_gpuhealth.policy.incidents import is_theirs, shows, shows_a_failed_hook
from slurm_gpuhealth.policy.ownership import PREFIX, Owner, owner

MAX_FAULTS = 64


def opened(incident_id: str, now: float, boot_id: str) -> Incident:
    return Incident(incident_id, now, boot_id, tested_boot=boot_id)


def closed(incident: Incident) -> Incident:
    return incident._replace(phase=Phase.CLOSED)


# What the node sees.


def faults_found(incident: Incident, failures: Sequence[Finding], boot_id: str, uuids: Sequence[str] = ()) -> Incident:
    """Add the failures, each with what clears it. Any failure revokes a pass. `uuids` are the node's GPUs."""
    is_new = incident.has_no_fault_or_hold and not incident.note
    gpus_in_doubt = not is_new and proof.needs_gpu_tests(incident)
    known = {fault.key: fault for fault in proof.faults_of(incident)}
    blamed = list(incident.hardware)
    for failure in failures:
        fault = proof.with_what_clears_it(faults.as_symptom(failure, incident.faults), gpus_in_doubt=gpus_in_doubt)
        fault = faults.brought_out_by(fault, incident.under_test)
        if fault.key in known:
            is_new_event = fault.seq is not None or incident.stage is Stage.TESTING
            known[fault.key] = faults.merged(known[fault.key], fault, is_new_event=is_new_event)
        elif len(known) < MAX_FAULTS or faults.owes_more_than_usual(fault):
            known[fault.key] = fault._replace(seq=None)
        # A fault that names no GPU is blamed on all of them, so that a new machine does not inherit it.
        blamed += [fault.gpu.uuid] if fault.gpu and fault.gpu.uuid else [] if incident.hardware else uuids
    earlier = incident.recent if incident.boot_id == boot_id else ()
    return incident._replace(
        phase=Phase.OPEN,
        faults=tuple(known.values()),
        recent=tuple(dict.fromkeys([*earlier, *(failure.key for failure in failures)]))[:MAX_FAULTS],
        hardware=tuple(dict.fromkeys(blamed)),
        boot_id=boot_id,
        pair_passed=incident.pair_passed and all(failure.tag != pairs.CHECK for failure in failures),
        note="" if incident.phase is Phase.PASSED else incident.note,
    )


def job_refused(incident: Incident) -> Incident:
    return incident._replace(refused=True)


def cause_found(incident: Incident, cause: str, codes: Collection[str], *, culprit: bool) -> Incident:
    """Other nodes have failed with this one. If that leaves it no offence, it is no repeat offender either."""
    marked = (f._replace(cause=cause, culprit=culprit) if f.tag in codes else f for f in incident.faults)
    incident = incident._replace(faults=tuple(marked))
    if offences.is_offence(incident):
        return incident
    return incident._replace(hold=holds.joined(hold for hold in holds.of(incident) if hold.kind is not Kind.REPEAT))


def process_died(incident: Incident) -> Incident:
    """The process that would not die has gone, so it no longer calls for a reboot."""
    after = (faults.repaired(f, Remedy.REBOOT) if f.tag == faults.UNKILLABLE else f for f in incident.faults)
    return incident._replace(faults=tuple(after))


def expectation_withdrawn(incident: Incident) -> Incident:
    """The node has never had a GPU, and `expect.gpus` no longer says that it has. Release 0.1 held such a node."""
    if not incident.faults or incident.hardware or any(f.tag not in ("driver", "missing") for f in incident.faults):
        return incident
    excused = (
        fault._replace(remedy=Remedy.RETEST, basis=Basis.CIRCUMSTANTIAL, setting="expect.gpus")
        for fault in incident.faults
    )
    hold = holds.joined(hold for hold in holds.of(incident) if hold.kind is not Kind.EXHAUSTED)
    return incident._replace(faults=tuple(excused), hold=hold)


def gpus_replaced(incident: Incident, uuids: Collection[str | None]) -> Incident:
    """Begin the ladder again if a GPU with a fault has gone. The other faults, and their holds, stay as they are."""
    before = proof.faults_of(incident)
    gone = [fault for fault in before if faults.left_with_its_gpu(fault, incident, uuids)]
    if not gone:
        return incident
    after = [f._replace(remedy=Remedy.RETEST, cleared_by=ClearedBy.TESTS) if f in gone else f for f in before]
    kept = {Kind.ADMIN, *(hold.kind for hold in holds.needed_by(after))}
    if any(fault.remedy is Remedy.REPLACE for fault in after if not proof.is_beyond_our_tests(fault)):
        kept.add(Kind.EXHAUSTED)
    hold = holds.joined(hold for hold in holds.of(incident) if hold.kind in kept)
    return incident._replace(faults=tuple(after), hold=hold, tried=None, failed=False, replaced=True)


# What Slurm shows.


def reason_written(incident: Incident, reason: str, state: NodeState) -> Incident:
    """Our reason has replaced any `Prolog error`, but a refused job that is still on the node can bring another."""
    return incident._replace(reason=reason, refused=incident.refused and state.busy)


def gpu_withheld(incident: Incident) -> Incident:
    """The node is in service with the bad GPU withheld, so Slurm shows no reason. That is no bypass."""
    return incident._replace(reason="", bypassed=False)


def reason_seen(incident: Incident, state: NodeState) -> Incident:
    return incident._replace(reason=state.reason)


def reconciled(incident: Incident, state: NodeState) -> Incident:
    """Learn from Slurm what happened behind the node's back."""
    # `gpuhc drain` writes the hold straight to Slurm when it cannot reach the node.
    is_rewritten = owner(state) is Owner.US and not shows(state, incident.reason)
    if is_rewritten and (written := holds.parse(reasons.parse(state.reason).hold)):
        hold = holds.joined([*written, *holds.of(incident)])
        incident = _needing_tests(incident)._replace(hold=hold, phase=Phase.OPEN, reason=state.reason)
    if is_theirs(incident, state) and not incident.has_no_fault_or_hold:
        incident = incident._replace(reason=state.reason)
    was_out = incident.reason.startswith(PREFIX) or incident.hold is not None
    if owner(state) is Owner.NOBODY and was_out and incident.phase is Phase.OPEN:
        incident = incident._replace(bypassed=True)
    # Slurm hears of a refusal only after its Prolog has ended, and shows the job on the node until then.
    if state.drained and not state.busy and not shows_a_failed_hook(state):
        incident = incident._replace(refused=False)
    return incident


def rebuilt(incident: Incident, state: NodeState, settings: Recovery | None = None) -> Incident:
    """Take up what our reason says, on a node that has lost its store and may since have seen new faults.

    A head node, which only adds a hold to the reason, passes no `settings`.
    """
    parsed = reasons.parse(state.reason)
    old = [] if parsed.fault is None else [parsed.fault]
    # A node that waited for a reboot has most likely had it, and lost its store with that very reboot.
    in_repair = parsed.stage is Stage.REQUALIFYING and "REBOOT_REQUESTED" not in state.flags
    rebooted = in_repair and parsed.tried in (Remedy.REBOOT, Remedy.SITE)
    if rebooted:
        old = [faults.repaired(fault, Remedy.REBOOT) for fault in old]
    seen_again = {fault.headline for fault in incident.faults}
    old = [fault for fault in old if fault.headline not in seen_again or faults.owes_more_than_usual(fault)]
    # The reason does not say which diag was running, so a node that may have gone down under one owes the longest.
    was_in_a_diag = parsed.stage is Stage.TESTING and settings and settings.diag_level > 1
    crashes = reasons.faults_for_a_crash(
        UnderTest(4 if was_in_a_diag else 0), "is owed, as it lost its store under test"
    )
    return incident._replace(
        faults=(*old, *map(faults.needing_tests, incident.faults), *parsed.other_faults, *crashes),
        hold=holds.joined([*holds.of(incident), *holds.parse(parsed.hold)]),
        tried=incident.tried or parsed.tried,
        went_down=parsed.stage is Stage.TESTING,
        owes_after_repair=parsed.owes_after_repair or bool(rebooted and settings and settings.after_repair),
        may_resume=parsed.may_resume,
        failed=parsed.stage in (Stage.FAILED, Stage.TESTING),  # a node that went down under test has failed it
        tested_boot="" if rebooted or parsed.stage is Stage.WAITING else incident.tested_boot,
        reason=state.reason,
    )


# Holds, and calls for a person.


def _needing_tests(incident: Incident) -> Incident:
    """Maintenance or a repair may change the GPUs, so a passing host check no longer returns the node by itself."""
    return incident._replace(faults=tuple(map(faults.needing_tests, incident.faults)))


def held_by_admin(incident: Incident, hold: Hold, now: float) -> Incident:
    text = holds.joined([hold, *holds.of(incident)])
    return _needing_tests(incident)._replace(phase=Phase.OPEN, hold=text, held_since=now, note="", bypassed=False)


def held_by_us(incident: Incident, new: Iterable[Hold], now: float) -> Incident:
    return incident._replace(phase=Phase.OPEN, hold=holds.joined([*holds.of(incident), *new]), held_since=now, note="")


def released(incident: Incident, ended: Collection[Hold]) -> Incident:
    """A person has ended these holds. That clears the faults that no test of ours can see."""
    present = holds.of(incident)
    accepted = [
        fault for fault in proof.faults_of(incident) if set(holds.needed_by([fault])) & set(ended) & set(present)
    ]
    after = (f._replace(cleared_by=ClearedBy.TESTS) if f in accepted else f for f in proof.faults_of(incident))
    return incident._replace(faults=tuple(after), hold=holds.joined(hold for hold in present if hold not in ended))


def waiting(incident: Incident, why: str) -> Incident:
    return incident._replace(note=f"{Stage.WAITING}: {why}")


def alerted(incident: Incident, why: str) -> Incident:
    """An empty `why` withdraws the call."""
    return incident._replace(alerted=why)


# A run, from its start to its end.


def claimed(incident: Incident, request: Request) -> Incident:
    if not request.unattended:
        incident = incident._replace(may_resume=request.resume, retries=0, alerted="", hand_back=False)
    note = reasons.RESTARTING if request.restarts_unattended else Stage.REQUALIFYING.value
    return incident._replace(phase=Phase.OPEN, note=note, under_test=UnderTest())


def fenced(incident: Incident, *, is_new: bool) -> Incident:
    """A bench begins. An incident that was open already keeps its note and its holds."""
    return incident._replace(phase=Phase.OPEN, note=Stage.TESTING.value if is_new else incident.note)


def repaired(incident: Incident, repair: Remedy) -> Incident:
    return incident._replace(faults=tuple(faults.repaired(fault, repair) for fault in incident.faults))


def after_repair_owed(incident: Incident, *, owed: bool) -> Incident:
    return incident._replace(owes_after_repair=owed)


def repair_begun(incident: Incident, repair: Remedy, mig: tuple[tuple[str, int], ...] = ()) -> Incident:
    highest = max(repair, incident.tried or repair, key=lambda rung: rung.rank)
    return _needing_tests(incident)._replace(tried=highest, failed=False, went_down=False, mig=incident.mig or mig)


def change_shown(incident: Incident, hold: Hold, now: float) -> Incident:
    """The hold of `gpuhc maintain` says how far its change is. It stops no run, so the note stays."""
    return held_by_admin(incident, hold, now)._replace(note=incident.note)


def change_begun(incident: Incident, mig: tuple[tuple[str, int], ...]) -> Incident:
    """The command of `gpuhc maintain` is about to run. It uses up no rung of the ladder."""
    return incident._replace(mig=incident.mig or mig)


def testing_begun(incident: Incident, repair: Remedy | None, boot_id: str, *, rebooted: bool) -> Incident:
    """From here on any fault fails the run. So does one that was logged since the repair's reboot."""
    recent = incident.recent if rebooted and incident.boot_id == boot_id else ()
    return (repaired(incident, repair) if repair else incident)._replace(recent=recent, note=Stage.TESTING.value)


def test_started(incident: Incident, level: int = 0, load_tests: Sequence[str] = ()) -> Incident:
    """Note a test before it runs, since a fault or a crash that it brings out is cleared only by that test."""
    before = incident.under_test
    started = UnderTest(max(before.level, level), tuple(dict.fromkeys([*before.load_tests, *load_tests])))
    return incident._replace(under_test=started)


def proven(incident: Incident, level: int, *, resume: bool) -> Incident:
    incident = incident._replace(under_test=UnderTest())
    if resume:
        return incident._replace(phase=Phase.PROVEN)
    return incident._replace(phase=Phase.PASSED, note=f"{Stage.PASSED} -r {level}")


def pair_test_passed(incident: Incident) -> Incident:
    return incident._replace(pair_passed=True, failed=False, retries=0, retry_at=0, note="", alerted="")


def pair_test_failed(incident: Incident) -> Incident:
    return incident._replace(pair_passed=False)


def yield_withdrawn(incident: Incident) -> Incident:
    """A fault or a hold came before the node was back from a sweep that gave way."""
    return incident._replace(hand_back=False)


def result_noted(incident: Incident, outcome: Outcome, repair: Remedy | None) -> Incident:
    """Show the outcome in the note. Any result but a pass revokes a pass."""
    if outcome.result is Result.FAILED:
        after = (faults.escalated(f, repair) if f.key in incident.recent else f for f in proof.faults_of(incident))
        incident = incident._replace(faults=tuple(after), phase=Phase.OPEN)
        lead = reasons.lead_fault(incident)
        says_no_more = lead and outcome.why == lead.headline
        note = f"{Stage.FAILED} requalification" if says_no_more else f"{Stage.FAILED}: {outcome.why}"
        return incident._replace(note=note)
    if outcome.result is Result.UNKNOWN:
        return incident._replace(phase=Phase.OPEN, note=f"{Stage.UNPROVEN}: {outcome.why}")
    return incident._replace(note="") if outcome.result is Result.HELD else incident


def _bench_ended(incident: Incident, run: Run, *, went_down: bool) -> Incident:
    """Leave the incident as it was before the bench, unless that found a fault or the node went down under load."""
    doubted = went_down or bool(incident.recent)
    if run.fenced:
        note = f"{Stage.UNPROVEN}: it went down under load" if went_down else ""
        return incident._replace(note=note, hand_back=not doubted)
    if incident.stage is Stage.PASSED:
        return incident._replace(note="") if doubted else incident._replace(phase=Phase.PASSED)
    return incident


def _attempt_counted(
    incident: Incident, run: Run, outcome: Outcome, now: float, boot_id: str, settings: Recovery
) -> Incident:
    """An attempt that neither used up a rung nor was the first to fail costs a retry, and a wait."""
    if run.undo and run.boot_id == boot_id:  # a repair that was not made uses up no rung
        tried, failed = run.undo
        incident = incident._replace(tried=Remedy(tried) if tried else None, failed=failed)
    if not outcomes.is_attempt(outcome):
        return incident
    failed = outcome.result is Result.FAILED
    advanced = failed and (run.request.repair is not None or not incident.failed)
    retries = incident.retries if advanced else incident.retries + 1
    retry_at = now if advanced else now + outcomes.retry_wait(retries, settings)
    return incident._replace(failed=incident.failed or failed, tested_boot=boot_id, retries=retries, retry_at=retry_at)


def run_ended(incident: Incident, run: Run, outcome: Outcome, now: float, boot_id: str, settings: Recovery) -> Incident:
    began, went_down = run.step is not Step.QUEUED, run.step in (Step.TEST, Step.SERVE) and run.boot_id != boot_id
    crashes = reasons.faults_for_a_crash(incident.under_test) if went_down else []
    incident = incident._replace(faults=(*incident.faults, *crashes), under_test=UnderTest())
    if run.request.kind is RunKind.BENCH:
        return _bench_ended(incident, run, went_down=went_down) if began else incident
    if began:
        incident = result_noted(incident, outcome, run.repaired)
    if began or run.request.kind is RunKind.RECOVERY:
        incident = _attempt_counted(incident, run, outcome, now, boot_id, settings)
    return incident._replace(hand_back=True) if run.request.precaution and outcomes.yielded(outcome) else incident
