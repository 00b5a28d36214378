"""Notes of what a repair has changed and must put back.

Each is kept twice: in the store, which outlives a reboot, and in a mark, which outlives damage to the store.
"""

from __future__ import annotations

import json
from typing import Any

from slurm_gpuhealth.node.context import Node


def read(node: Node, name: str) -> Any:
    mark = node.marks.get(name)
    return json.loads(mark) if mark else node.store.memo(name)


def write(node: Node, name: str, value: object) -> None:
    """An empty value removes the note."""
    node.marks.clear(name)  # on a full disk, the new mark may not replace the old
    if value:
        node.marks.set(name, json.dumps(value))
    node.save(memos={name: value or None})
