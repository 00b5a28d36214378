"""`gpuhc note` on the head node."""

from __future__ import annotations

from collections.abc import Sequence

from slurm_gpuhealth.errors import GpuhcError, SlurmError
from slurm_gpuhealth.fleet.overrides import Answer
from slurm_gpuhealth.fleet.transport import Transport
from slurm_gpuhealth.model.findings import Status
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.policy import extra, notes
from slurm_gpuhealth.policy.notes import Note
from slurm_gpuhealth.slurm.client import Slurm


def _leave_in_slurm(slurm: Slurm, name: str, note: Note, problem: str) -> Answer:
    try:
        before = slurm.node(name).extra
        if not extra.has_room(before):
            return Status.UNKNOWN, f"not noted, because {notes.NO_ROOM}, and {problem}"
        note = note._replace(time=max(note.time, notes.read(before).time + 0.001))
        slurm.update(name, f"Extra={extra.merged(before, note.keys)}")
    except SlurmError as error:
        return Status.UNKNOWN, f"not noted: {error}"
    done = "noted" if note.text else "cleared"
    return Status.OK, f"{done} in Slurm; the node will add it to its history when it is back ({problem})"


def put(transport: Transport, nodes: Sequence[NodeState], note: Note) -> dict[str, Answer]:
    def one(state: NodeState) -> Answer:
        try:
            answer = transport.ask(state, {"op": "note", "note": note})
        except GpuhcError as error:
            return _leave_in_slurm(transport.slurm, state.name, note, str(error))
        return Status(answer["status"]), answer["summary"]

    return transport.on_each(nodes, one)
