"""The withheld GPU in the node's Extra field: for `status`, and for a node that loses its store."""

from __future__ import annotations

from slurm_gpuhealth.errors import LockBusy, SlurmError
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.node.incident import withholding
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.node.telemetry import extra_field
from slurm_gpuhealth.policy import isolation, reasons

_TIME = 20


def keys(node: Node) -> dict[str, str]:
    """Return the keys to write. They are emptied once the node has our reason again, or its incident is closed."""
    current, incident = withholding.load(node), node.store.incident()
    if current is None:
        return {}
    if incident is None or not isolation.needs_extra_field(current, incident):
        return isolation.NO_KEYS
    return {
        isolation.REASON_KEY: reasons.compose(incident),
        isolation.SINCE_KEY: f"{current.since:.0f}",
        isolation.SAVED_KEY: f"{current.saved // 3600:.0f}",
    }


def clear_if_over(node: Node) -> None:
    """Call this after a resume, without the node lock. A reason left in Extra drains a node that loses its store."""
    if keys(node) == isolation.NO_KEYS:
        deadline = Deadline.after(_TIME)
        try:
            extra_field.write(node, isolation.NO_KEYS, deadline, patience=deadline.within(5))
        except (LockBusy, SlurmError) as error:
            node.log.write("warning", f"{error}; the next health check clears the withheld GPU from the Extra field")
