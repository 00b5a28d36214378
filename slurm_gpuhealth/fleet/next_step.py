"""What an administrator should do next about a node that gpuhc has drained."""

from __future__ import annotations

import re

from slurm_gpuhealth.config.settings import Recovery
from slurm_gpuhealth.model.findings import Finding, Remedy
from slurm_gpuhealth.model.incidents import AT_WORK, Stage
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.policy import checker, holds, maintenance, reasons
from slurm_gpuhealth.policy.maintenance import Progress
from slurm_gpuhealth.policy.ownership import nobody_else_at_work

NODE = "{node}"
_REBOOT = {"REBOOT_REQUESTED", "REBOOT_ISSUED"}

# What to do first, by a fault's tag. No reset or reboot fixes these.
_CAUSES = {
    ("hot", "slowdown"): "check the cooling and the power supply of {part}",
    ("slow", "under-load"): "check the cooling and the power limit of {part}",
    ("ib", "ib_flap"): "check the cable and the switch port of {part}",
    ("ib_pcie",): "reseat the card of {part}",
    ("fabric",): "check Fabric Manager",
    ("clique",): "put {part} in its node's NVLink partition",
    ("imex",): "check nvidia-imex",
    ("vbios",): "flash the VBIOS of {part}, or change expect.vbios",
    ("mount",): "mount the file system",
    ("disk",): "free space on the disk, or repair it",
    ("service",): "start the service",
    ("drive",): "replace the dead drive",
    ("mce",): "replace the part that the BMC's log names",
    ("amdgpu",): "reboot it and test it with AMD's tools",
}
# The same, for faults that a repair often cures, once the repairs have failed.
_CAUSES_AFTER_REPAIRS = {
    ("xid79", "offbus", "lost", "missing", "rminit", "bind", "gone"): "power it off, and reseat or replace {part}",
    ("pcie", "aer"): "reseat or replace {part}",
    ("nvlink",): "check Fabric Manager and the NVLink bridge or baseboard of {part}",
    ("driver",): "finish the driver's installation, or change expect.driver",
}


def _part(fault: Finding) -> str:
    port = re.match(r"\S+/[0-9]+(?= )", fault.summary)
    return fault.gpu.label if fault.gpu else port[0] if port else "the faulty part"


def _physical_cause(fault: Finding | None) -> str | None:
    if not fault:
        return None
    causes = _CAUSES | (_CAUSES_AFTER_REPAIRS if fault.remedy is Remedy.REPLACE else {})
    return next((step.format(part=_part(fault)) for tags, step in causes.items() if fault.tag in tags), None)


def _repair_by_hand(fault: Finding | None) -> str | None:
    if not fault:
        return None
    steps = {
        Remedy.REPLACE: f"replace {_part(fault)}",
        Remedy.REBOOT: "reboot it",
        Remedy.RESET: f"reset {_part(fault)}",
    }
    return steps.get(fault.remedy)


def _what_blocks_a_test(node: NodeState) -> str | None:
    return {
        checker.PAUSED: f"gpuhc unpause {NODE}",
        checker.DRY_RUN: "set dry_run = false",
        checker.BROKEN: f"fix the problems that gpuhc doctor {NODE} shows",
    }.get(checker.read(node.extra).mode)


def _in_order(*steps: str | None) -> str:
    return ", then ".join(filter(None, steps))


def next_step(node: NodeState, parsed: reasons.Parsed, recovery: Recovery) -> str:
    fault, blocker = parsed.fault, _what_blocks_a_test(node)
    cause, count = _physical_cause(fault), len(holds.parse(parsed.hold))
    each = f", once for each of its {count} holds" if count > 1 else ""
    if "NOT_RESPONDING" in node.flags and not node.rebooting:  # every command needs the node to answer
        return "its slurmd does not answer: check that the node is up, then run systemctl status slurmd on it"
    if change := next(filter(None, (maintenance.read_hold(hold.text) for hold in holds.parse(parsed.hold))), None):
        if change.progress is Progress.FAILED:
            return f"read gpuhc history {NODE}, then run the same gpuhc maintain with --retry"
        return "none while gpuhc maintain runs; if it has stopped, run the same command again"
    if parsed.stage is Stage.PASSED or (count and not fault):
        is_dry = checker.read(node.extra).mode == checker.DRY_RUN
        return _in_order(blocker if is_dry else None, f"gpuhc resume {NODE}{each}, when you are ready")
    if count:
        command = "resume" if fault and fault.tag == "amdgpu" else "requalify --force"
        return _in_order(cause or _repair_by_hand(fault), blocker, f"gpuhc {command} {NODE}{each}")
    if parsed.stage in AT_WORK:
        return blocker or ("wait for its jobs to end" if node.busy else "wait for the tests")
    if parsed.needs_pair_test:
        return _in_order("fix its network", blocker, f"run gpuhc fabric on {NODE} and a healthy node")
    remedy = fault.remedy if fault else Remedy.RETEST
    is_free = nobody_else_at_work(node._replace(flags=node.flags - _REBOOT))
    if recovery.auto and is_free and parsed.stage is not Stage.WAITING and remedy is not Remedy.REPLACE:
        later = ", once its jobs end" if node.busy else ""
        first = _in_order(cause, blocker)
        return f"{first}; recovery is automatic{later}" if first else f"none: recovery is automatic{later}"
    by_hand = None if remedy in recovery.repairs else _repair_by_hand(fault)
    return _in_order(cause or by_hand, blocker, f"gpuhc requalify {NODE}")
