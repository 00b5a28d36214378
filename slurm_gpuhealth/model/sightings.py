"""A node's fault, as it is published to the other nodes so that they can find a common cause."""

from __future__ import annotations

from slurm_gpuhealth.model.value import NamedTuple


class Sighting(NamedTuple):
    node: str
    at: int
    codes: tuple[str, ...]
    scopes: tuple[str, ...] = ()  # what it shares with other nodes, each a kind and a name, such as "block rack1"
    incident: str = ""  # empty if the fleet limit kept the node in service
    cause: str = ""  # "SCOPE@TIME", once it is part of a common cause that has been announced
    shared: tuple[str, ...] = ()  # the codes that this cause explains
    culprit: bool = False

    # Set if one job held the GPU, and a program could have provoked the fault.
    run: str = ""  # the job's id, and its restarts
    work: str = ""  # equal for jobs of the same user and name
    started: int = 0
    gpu: str = ""
    named: bool = False  # the job has been named for provoking faults
