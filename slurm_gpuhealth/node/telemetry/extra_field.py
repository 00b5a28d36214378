"""Show the checker's own state and the node's note in Slurm's Extra field, writing it only when they change."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from contextlib import suppress

from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.findings import Status, having, unknown
from slurm_gpuhealth.model.incidents import Event
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.model.text import one_line
from slurm_gpuhealth.node.health import passive
from slurm_gpuhealth.node.health.passive import Observation
from slurm_gpuhealth.node.runtime import memos
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.policy import checker, extra, notes
from slurm_gpuhealth.policy.checker import Checker
from slurm_gpuhealth.policy.notes import Note
from slurm_gpuhealth.slurm.client import Slurm

_LENGTH = 120


def _broken_file(node: Node) -> str:
    """Return the file that a hook's wrapper creates after it has told Slurm that the checker is broken."""
    return f"/run/gpuhc/{node.name}.broken"


def mode(node: Node) -> str:
    return checker.PAUSED if node.paused else checker.DRY_RUN if node.config.dry_run else checker.LIVE


def _mode_keys(node: Node) -> dict[str, str]:
    return {"mode": mode(node), "until": f"{node.pause.end or 0:.0f}" if node.paused else ""}


def of_a_health_check(node: Node, seen: Observation, deadline: Deadline) -> dict[str, str]:
    if not node.config.warnings.extra:
        return Checker()._asdict()
    blind = [finding for finding in having(Status.UNKNOWN, seen.findings) if finding.seq is None]
    if not node.store.database.durable:
        blind.insert(0, unknown("state_dir", "cannot be written, so nothing is recorded or repaired"))
    would = []
    if node.config.dry_run and not node.paused:
        # A reader starts where a live run would, so it also finds the lines that the dry run has passed.
        logged = passive.observe_log(Node(node.config, "check", read_only=True), deadline.within(5))
        would = list(having(Status.FAILURE, [*logged.findings, *seen.findings]))
    first = [one_line(found[0].headline, _LENGTH) if found else "" for found in (blind, would)]
    wanted = Checker(day=checker.day_of(node.name, time.time()), blind=first[0], would=first[1])
    return checker.steadied(wanted._asdict() | _mode_keys(node), node.recall(memos.EXTRA_SHOWN)[1])


def is_due(node: Node, wanted: Mapping[str, str], state: NodeState | None) -> bool:
    """Whether Slurm may show something else. `state` is a fresh reading, if there is one."""
    boot_id, shown = node.recall(memos.EXTRA_SHOWN)
    if any(shown.get(key, "") != value for key, value in wanted.items()) or os.path.exists(_broken_file(node)):
        return True
    if state:
        return extra.merged(state.extra, {**wanted, **_note_keys(node)}) != state.extra
    # A live node gets a reading after each boot anyway.
    return boot_id != node.boot_id and mode(node) != checker.LIVE and any(wanted.values())


def _note_keys(node: Node) -> dict[str, str]:
    note = Note(*node.recall(memos.NOTE))
    return note.keys if note.text else dict.fromkeys(notes.KEYS, "")


def keep_note(node: Node, note: Note) -> None:
    node.commit(Event("note", note.summary), memos=memos.NOTE.entry(note))


def write(node: Node, wanted: Mapping[str, str], deadline: Deadline, *, patience: Deadline | None = None) -> bool:
    """Write those keys and the note. Return False if someone else's text leaves no room for them."""
    slurm = Slurm.for_node(node, deadline)
    with node.lock("cause-look", patience):  # the search for a common cause writes the same field
        before = slurm.node(node.name).extra
        if (theirs := notes.read(before)).time > Note(*node.recall(memos.NOTE)).time:
            keep_note(node, theirs)
        if (after := extra.merged(before, {**wanted, **_note_keys(node)})) != before:
            slurm.update(node.name, f"Extra={after}")
        if wanted:
            node.remember(memos.EXTRA_SHOWN, (node.boot_id, {**node.recall(memos.EXTRA_SHOWN)[1], **wanted}))
    if "day" in wanted:
        with suppress(OSError):
            os.unlink(_broken_file(node))
    return extra.has_room(before)


def write_mode(node: Node, deadline: Deadline) -> None:
    """Show at once that a pause has begun or ended. Only a health check may say that a broken checker works again."""
    if node.config.warnings.extra and node.recall(memos.EXTRA_SHOWN)[1] and not os.path.exists(_broken_file(node)):
        write(node, _mode_keys(node), deadline, patience=deadline)


def withdraw(node: Node) -> None:
    """Called by `uninstall`, so that a later installation writes the field again."""
    node.remember(memos.EXTRA_SHOWN, None)
