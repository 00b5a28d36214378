"""Slurm's name for this node. It need not be the host's, and only the hooks are told it."""

from __future__ import annotations

import os
from contextlib import suppress

from slurm_gpuhealth.config.load import ConfigFile, node_name
from slurm_gpuhealth.errors import SlurmError
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.slurm.client import Slurm
from slurm_gpuhealth.slurm.conf import slurm_env
from slurm_gpuhealth.slurm.slurmd import given_name, slurmd_pids

_TIME = 5


def _aliases(config: ConfigFile, guess: str) -> list[str] | None:
    paths = config.for_node(guess).paths
    with suppress(SlurmError):
        if slurm_env(paths.slurm_conf):  # without a slurm.conf, scontrol would search DNS for one
            return Slurm(paths, Deadline.after(_TIME)).aliases()
    return None


def ask_slurm(config: ConfigFile) -> str | None:
    """None if Slurm cannot tell, as before slurmd has started on a configless node."""
    guess = node_name()
    if os.environ.get("SLURMD_NODENAME"):
        return guess
    slurmds = slurmd_pids()
    # Cloud and dynamic nodes get their names only from slurmd's -N.
    names = [name for name in map(given_name, slurmds) if name] or _aliases(config, guess)
    if names is None:
        return None
    if guess in names or (slurmds and not names):
        return guess
    return names[0] if len(set(names)) == 1 else None
