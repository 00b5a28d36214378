"""`gpuhc note` on the node."""

from __future__ import annotations

from slurm_gpuhealth.errors import LockBusy, SlurmError
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Status
from slurm_gpuhealth.node.runtime import memos, persist
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.node.telemetry import extra_field
from slurm_gpuhealth.policy import notes
from slurm_gpuhealth.policy.notes import Note


def put(node: Node, note: Note) -> tuple[Status, str]:
    deadline = Deadline.after(60)
    try:
        extra_field.write(node, {}, deadline, patience=deadline)  # takes up a note that was left while it was down
        # The head nodes' clocks may differ, and the note that comes last must win.
        after = Note(*node.recall(memos.NOTE)).time + 0.001
        extra_field.keep_note(node, note._replace(time=round(max(note.time, after), 3)))
        has_room = extra_field.write(node, {}, deadline, patience=deadline)
    except LockBusy:
        raise SlurmError("the node is busy writing to Slurm; try again") from None
    persist.snapshot(node, Deadline.after(20))
    if not has_room and note.text:
        return Status.WARNING, f"noted in the history, but status cannot show it: {notes.NO_ROOM}"
    return Status.OK, "noted" if note.text else "cleared"
