"""A node's note: a ticket or a remark, which holds nothing.

The node keeps it in its store and shows it in its Extra field. For a node that is down, a head node writes that field
itself, and the node takes the note from there. So each copy has its time, and the newer one wins.
"""

from __future__ import annotations

import re

from slurm_gpuhealth.model.value import NamedTuple
from slurm_gpuhealth.policy import extra

MAX_LENGTH = 200
KEYS = ("note", "noted")
NO_ROOM = "the node's Extra field holds text that is not a JSON object"


class Note(NamedTuple):
    text: str = ""  # empty once it has been cleared
    by: str = ""
    time: float = 0

    @property
    def summary(self) -> str:
        return f"{self.by}: {self.text}" if self.text else f"{self.by} cleared the note"

    @property
    def keys(self) -> dict[str, str]:
        return {"note": self.text, "noted": f"{self.time:.3f} {self.by}"}


def read(text: str) -> Note:
    values = extra.ours(text)
    noted = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?) (.*)", values.get("noted", ""))
    return Note(values.get("note", ""), noted[2], float(noted[1])) if noted else Note()
