"""The only code that changes a node's state. It refuses to change a drain that gpuhc does not own."""

from __future__ import annotations

from slurm_gpuhealth.errors import SlurmError
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.policy.ownership import PREFIX, PROLOG_ERROR, Owner, owner, resume_blocker
from slurm_gpuhealth.slurm.client import Slurm

RESUMED = "resumed by gpuhc"


def drained_by_a_prolog(before: NodeState, state: NodeState) -> bool:
    """Whether the node has changed as a failed Prolog changes it.

    Slurm then adds DRAIN, and writes its reason only if the node has none or "Not responding". A reason of ours never
    counts, since the node itself may have written it again for a fault.
    """
    is_slurms = state.reason in (PROLOG_ERROR, before.reason) and not state.reason.startswith(PREFIX)
    return state.drained and not before.drained and is_slurms


class DrainManager:
    """Drains, resumes and reboots one node.

    Each of these takes the state that the caller has just read, and returns the state read back.
    """

    def __init__(self, slurm: Slurm, node: str) -> None:
        self.slurm, self._node = slurm, node

    def read(self) -> NodeState:
        return self.slurm.node(self._node)

    def reason_time(self) -> int:
        """Return when the node's reason was written, or 0 if it has none."""
        stamps = self.slurm.call("sinfo", "-n", self._node, "--local", "-a", "-h", "-o", "%H").split()
        return int(stamps[0]) if stamps and stamps[0].isdecimal() else 0

    def drain(self, state: NodeState, reason: str, *, claimed: bool = False) -> NodeState:
        """Drain the node with this reason. With `claimed`, replace the current reason even if someone else wrote it."""
        if owner(state) is Owner.OTHER and not claimed:
            raise SlurmError(f"{self._node} is out of service for someone else's reason: {state.reason}")
        settings = ["State=DRAIN", f"Reason={reason}"]
        # A ResumeAfter timer survives a DRAIN, and would resume the node untested.
        # To read the timer would fetch every node, so it is cancelled wherever there can be one.
        is_out = state.drained or "DOWN" in state.flags
        may_have_timer = state.resume_timer or (is_out and self.slurm.has_resume_timers())
        try:
            self.slurm.update(self._node, *settings, *(["ResumeAfter=-1"] if may_have_timer else []))
        except SlurmError:
            if not state.resume_timer:
                raise
            self.slurm.update(self._node, *settings)
        after = self.read()
        if not after.drained:
            raise SlurmError(f"{self._node} is not drained, though scontrol accepted the DRAIN")
        return after

    def resume(self, state: NodeState, *, claimed: bool = False) -> NodeState:
        if owner(state) is not Owner.US and not claimed:
            raise SlurmError(f"{self._node} was not drained by gpuhc")
        if blocker := resume_blocker(state):
            raise SlurmError(f"{self._node} cannot be resumed: {blocker}")
        # Some versions leave the reason on a resumed node, and a later DRAIN flag would make ours look current.
        self.slurm.update(self._node, "State=RESUME", f"Reason={RESUMED}")
        after = self.read()
        if owner(after) is Owner.US:
            raise SlurmError(f"{self._node} is still drained, though scontrol accepted the RESUME")
        return after

    def undo_prolog_drain(self, before: NodeState, state: NodeState) -> NodeState:
        """Remove the drain that a failed Prolog has added. Unlike RESUME, UNDRAIN keeps DOWN and a pending reboot."""
        if not drained_by_a_prolog(before, state):
            raise SlurmError(f"{self._node} was not drained by a failed Prolog")
        reason = [] if state.reason == before.reason else [f"Reason={before.reason or RESUMED}"]
        self.slurm.update(self._node, "State=UNDRAIN", *reason)
        after = self.read()
        if drained_by_a_prolog(before, after):
            raise SlurmError(f"{self._node} is still drained, though scontrol accepted the UNDRAIN")
        return after

    def reboot(self, state: NodeState) -> NodeState:
        if owner(state) is not Owner.US:
            raise SlurmError(f"{self._node} was not drained by gpuhc")
        self.slurm.reboot(self._node)
        return self.read()
