"""The reason that Slurm shows: one line that holds enough to rebuild its incident.

    gpuhc: [held: TEXT; ...fault: ]WHAT; [tried REPAIR; ][NOTE; ]needs NEXT STEP[ (owes: DEBT, ...)]

`sinfo -R` shows only the first 20 characters, so the essentials come first. WHAT is only one of the faults. The debts
are whatever else must be cleared, which a node that loses its store would otherwise forget.

One debt is not recorded: that an XID came under a diag of level 3 or below. On a node that has lost its store, a lower
--level clears such an XID.
"""

from __future__ import annotations

import re

from slurm_gpuhealth.model.findings import Basis, ClearedBy, Finding, Remedy, Status
from slurm_gpuhealth.model.gpus import Gpu
from slurm_gpuhealth.model.incidents import Incident, Phase, Stage, UnderTest
from slurm_gpuhealth.model.text import one_line
from slurm_gpuhealth.model.value import NamedTuple
from slurm_gpuhealth.policy import maintenance, pairs, proof
from slurm_gpuhealth.policy.ownership import PREFIX

MAX_LENGTH = 2000

# The fleet limit counts the reasons that have this.
_CIRCUMSTANTIAL = " (circumstantial)"
# The `check` of a fault that was read from a reason: its WHAT, or one of its debts.
_FROM_REASON, _FROM_DEBT = "reason", "debt"

# By a fault's tag, what the node learns of its port.
_PORT_KEYS = {**dict.fromkeys(("ib", "ib_flap", "efa", "cxi"), "ib_rate"), "ib_pcie": "pcie_width"}
_PORT = r"(\S+/[0-9]+) |((?:efa_|rdmap|cxi)[0-9]\w*) "  # the kernel log names only the card, which has one port

_NEEDS = {Remedy.RETEST: "retest", Remedy.RESET: "reset", Remedy.REBOOT: "reboot", Remedy.REPLACE: "replacement"}
_RESUME, _FABRIC, _AFTER_REPAIR = "gpuhc resume", "gpuhc fabric", "recovery.after_repair"
# The note of a node that has a place under fleet.max_reboots.
RESTARTING = f"{Stage.REQUALIFYING} with a restart"
_FORMAT = (
    r"(?:held: (?P<hold>.*?); (?:fault: (?P<held_fault>[^;]*); )?|(?P<fault>[^;]*); )??"
    r"(?:tried (?P<tried>reset|reboot|site-repair); )?"
    rf"(?:(?P<note>(?:{'|'.join(Stage)})\b[^;]*); )?"
    r"needs (?P<step>(?P<needs>\w+)[^;]*)"  # Slurm may append to it, as in " : reboot issued"
)


class Parsed(NamedTuple):
    fault: Finding | None = None
    hold: str | None = None
    tried: Remedy | None = None
    stage: Stage | None = None
    other_faults: tuple[Finding, ...] = ()  # one for each debt
    owes_after_repair: bool = False
    needs_pair_test: bool = False
    may_resume: bool = True
    is_restarting: bool = False


def lead_fault(incident: Incident) -> Finding | None:
    """The fault that needs most, and of those the first, which is the likeliest cause of the rest."""
    return max(incident.faults, key=lambda fault: fault.remedy.rank, default=None)


def is_circumstantial(incident: Incident) -> bool:
    return bool(incident.faults) and all(fault.basis is Basis.CIRCUMSTANTIAL for fault in incident.faults)


def need(incident: Incident) -> str:
    fault = lead_fault(incident)
    return _NEEDS.get(fault.remedy, "retest") if fault else "retest"


def _next_step(incident: Incident) -> str:
    if maintenance.read_hold(incident.hold or "") and not incident.faults:
        return "gpuhc maintain" if incident.stage is Stage.REQUALIFYING else "gpuhc maintain --retry, or a person"
    if incident.phase is Phase.PASSED or (incident.hold is not None and not incident.faults):
        return _RESUME
    if incident.hold is not None:
        return f"{need(incident)}, then gpuhc requalify --force"
    step = _FABRIC if pairs.owes_a_test(incident) and need(incident) == "retest" else need(incident)
    return step + (f", or override with {_RESUME}" if incident.bypassed else "")


def _segment(text: str) -> str:
    return one_line(text.replace(";", ","), 120)


def _port_of(fault: Finding) -> tuple[str, float] | None:
    """The network port that has fallen short, and the rate or width that it had. A reason has both in its text."""
    port = re.match(_PORT, fault.described) if fault.tag in _PORT_KEYS else None
    before = re.search(r"not x?([0-9]+(?:\.[0-9]+)?)$", fault.summary)
    return (port[1] or f"{port[2]}/1", float(before[1]) if before else 0) if port else None


def expected_of_ports(incident: Incident) -> dict[str, float]:
    """What the node had learned of the ports that its reason names, for a node that has lost that with its store."""
    from_reason = (fault for fault in incident.faults if fault.check in (_FROM_REASON, _FROM_DEBT))
    expected: dict[str, float] = {}
    for fault in from_reason:
        if port := _port_of(fault):
            expected.setdefault(f"{port[0]} ib_rate", 0)  # whatever its fault was, it must be there and up
            key = f"{port[0]} {_PORT_KEYS[fault.tag]}"
            expected[key] = max(port[1], expected.get(key, 0))
    return expected


def _debts_of(fault: Finding) -> list[str]:
    """What the usual tests would not clear of this fault, in the words that `_fault_for_debt` reads."""
    if port := _port_of(fault):
        return [f"{fault.tag} {port[0]} at {port[1]:g}" if port[1] else f"{fault.tag} {port[0]}"]
    debts = [f"{test} at -r {fault.level}" for test in fault.tests] or ([f"-r {fault.level}"] if fault.level else [])
    debts += proof.load_tests_owed([fault]) or ([proof.UNDER_LOAD] if proof.showed_under_load([fault]) else [])
    may_be_a_host_check = fault.check == _FROM_REASON and fault.basis is Basis.CIRCUMSTANTIAL and not fault.gpu
    if fault.cleared_by is ClearedBy.PERSON:
        debts.append(f"a person for {fault.tag}")
    elif fault.tag == pairs.CHECK or fault.check in (*proof.HOST_CHECKS, _FROM_DEBT) or may_be_a_host_check:
        debts += [] if debts else [fault.tag]
    return debts


def _fault_for_debt(debt: str, basis: Basis, summary: str = "was owed when the store was lost") -> Finding:
    fault = Finding(_FROM_DEBT, Status.FAILURE, summary, None, Remedy.RETEST, basis, cleared_by=ClearedBy.TESTS)
    if diag := re.fullmatch(r"(?:(\w+) at )?-r ([1-4])", debt):
        return fault._replace(code="diag", part=debt, level=int(diag[2]), tests=(diag[1],) if diag[1] else ())
    if port := re.fullmatch(r"(\w+) (\S+/[0-9]+)(?: at ([0-9.]+))?", debt):
        return fault._replace(code=port[1], part=port[2], summary=f"fell short, not {port[3] or 0}")
    tag = debt.removeprefix("a person for ")
    return fault._replace(code=tag, cleared_by=ClearedBy.TESTS if tag == debt else ClearedBy.PERSON)


def faults_for_a_crash(tests: UnderTest, summary: str = "took the node down") -> list[Finding]:
    """One fault for each unusual test under which the node went down, so that it must pass that test to return."""
    levels = [f"-r {tests.level}"] if tests.level > proof.USUAL_LEVEL else []
    return [_fault_for_debt(debt, Basis.AFTER_BOOT, summary) for debt in (*levels, *tests.load_tests)]


def _debts(incident: Incident, shown: Finding | None) -> list[str]:
    """The debts that the reason does not imply already. `shown` is its fault, as `parse` will read it."""
    debts = [_AFTER_REPAIR] if incident.owes_after_repair else []
    if incident.phase is Phase.PASSED:
        return debts
    debts += incident.under_test.load_tests
    debts += [] if incident.may_resume or incident.hold is not None else [_RESUME]
    if shown is None:
        return debts
    for fault in proof.faults_of(incident):
        # The usual level needs no mention, unless it takes a particular test.
        implied = shown.level if fault.tests else max(shown.level, proof.USUAL_LEVEL)
        is_covered = fault.level <= implied and set(fault.tests) <= set(shown.tests)
        if not (fault.tag == pairs.CHECK and incident.pair_passed):
            debts += _debts_of(fault._replace(level=0, tests=()) if is_covered else fault)
    return [debt for debt in dict.fromkeys(debts) if debt not in (shown.tag, *_debts_of(shown))]


def compose(incident: Incident) -> str:
    segments, shown = [] if incident.hold is None else [f"held: {incident.hold}"], None
    if fault := lead_fault(incident):
        what = _segment(fault.headline) + (_CIRCUMSTANTIAL if is_circumstantial(incident) else "")
        shown = _fault(what, fault.remedy, incident.tried)
        segments.append(f"fault: {what}" if segments else what)
    if incident.tried:
        segments.append(f"tried {incident.tried}")
    if incident.note or not segments:
        segments.append(_segment(incident.note or Stage.UNPROVEN))
    debts = _debts(incident, shown)
    owes = f" (owes: {', '.join(debts)})" if debts else ""
    return PREFIX + "; ".join([*segments, f"needs {_next_step(incident)}{owes}"])


def parse(reason: str) -> Parsed:
    """Any text after our prefix gives a fault, so that a reason in another form is not taken for nothing."""
    text = one_line(reason.removeprefix(PREFIX), MAX_LENGTH)
    found = re.fullmatch(_FORMAT, text)
    if not found:
        return Parsed(_fault(text, Remedy.RETEST, None))
    remedy = next((remedy for remedy, word in _NEEDS.items() if word == found["needs"]), Remedy.RETEST)
    tried = Remedy(found["tried"]) if found["tried"] else None
    what = found["fault"] or found["held_fault"]
    fault = _fault(what, remedy, tried) if what else None
    owes = re.search(r" \(owes: ([^)]+)\)", found["step"])
    debts = owes[1].split(", ") if owes else []
    basis = fault.basis if fault else Basis.AFTER_BOOT
    others = tuple(_fault_for_debt(debt, basis) for debt in debts if debt not in (_AFTER_REPAIR, _RESUME))
    stage, needs_pair_test = Stage.of(found["note"] or ""), found["step"].startswith(_FABRIC)
    may_resume = stage is not Stage.PASSED and _RESUME not in debts
    flags = (_AFTER_REPAIR in debts, needs_pair_test, may_resume, found["note"] == RESTARTING)
    return Parsed(fault, found["hold"], tried, stage, others, *flags)


def _fault(headline: str, remedy: Remedy, tried: Remedy | None) -> Finding:
    basis = Basis.CIRCUMSTANTIAL if headline.endswith(_CIRCUMSTANTIAL) else Basis.CONCLUSIVE
    tag, _, rest = headline.removesuffix(_CIRCUMSTANTIAL).partition(" ")
    named = re.match(r"gpu([0-9]{1,3}) ", rest)
    gpu = Gpu(int(named[1])) if named else None
    fault = Finding(_FROM_REASON, Status.FAILURE, rest[named.end() if named else 0 :], gpu, remedy, basis, tag)
    # After a repair, a call for replacement may be an escalated one. If it is not, the reason has that as a debt.
    as_found = fault._replace(remedy=Remedy.RETEST) if tried and not proof.is_beyond_our_tests(fault) else fault
    return proof.with_what_clears_it(as_found)._replace(remedy=remedy)
