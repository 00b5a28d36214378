"""Turn what a failed srun printed into its cause and the fix."""

from __future__ import annotations

import re

from slurm_gpuhealth.errors import SlurmError, Unreachable
from slurm_gpuhealth.model.text import one_line
from slurm_gpuhealth.slurm.client import Slurm
from slurm_gpuhealth.slurm.srun import release_of

USE_SSH = 'set transport.kind = "ssh"'


class Blocked(Unreachable):
    """The site's set-up keeps srun from a node, so trying again cannot help."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(f"{cause}; {fix}")
        self.cause, self.fix = cause, fix


def slingshot() -> Blocked:
    return Blocked("with switch/hpe_slingshot, a step without an allocation crashes slurmstepd", USE_SSH)


def prolog_failed(err: str) -> bool:
    return "Job prolog failed" in err


def timed_out(err: str) -> bool:
    """Whether slurmd took the request and did not answer, as when its Prolog is slow."""
    return "Socket timed out" in err or not _lines(err)


def _lines(err: str) -> list[str]:
    return [line for line in err.splitlines() if line.strip() and "do not allocate" not in line]


def complaint(err: str) -> str:
    if not (lines := _lines(err)):
        return "it does not answer srun"
    # Python says what went wrong last, and srun first.
    own = [line for line in lines if not line.startswith("srun:")]
    return one_line((own[-1] if own else lines[0]).removeprefix("srun: error: "), 200)


def _newer_than_node(slurm: Slurm, node: str) -> Blocked | None:
    """srun learns a node's protocol only from an allocation. Without one it speaks its own."""
    try:
        ours = slurm.call("srun", "--version").strip().rpartition(" ")[2]
        theirs = slurm.call("sinfo", "-a", "-h", "-n", node, "-O", "Version").strip().partition("\n")[0].strip()
    except SlurmError:
        return None
    if not release_of(ours) > release_of(theirs) > ():
        return None
    fix = f"until the node is upgraded, set paths.slurm_bin to the older commands, or {USE_SSH}"
    return Blocked(f"srun {ours} is newer than its slurmd {theirs}", fix)


def explain(slurm: Slurm, node: str, err: str) -> Unreachable:
    """Return the error for an srun that did not start its command."""
    said = complaint(err)
    if "cli_filter plugin terminated" in err:
        fix = 'add the options that it requires, as in transport.srun_options = ["--account=ops"]'
        return Blocked(f"the site's cli_filter refused srun: {said}", fix)
    if re.search(r"auth/slurm: (cannot stat|Could not load key file)", err):
        fix = f"set SLURM_SACK_KEY to the path of slurm.key, or {USE_SSH}"
        return Blocked("without an allocation, srun needs the key of auth/slurm and cannot read it", fix)
    if re.search(r"unrecognized option|is ambiguous", err):
        return Blocked(one_line(_lines(err)[0]), "correct transport.srun_options")
    if "Can't find an address" in err:
        cause = "srun cannot find its address; before Slurm 23.11, srun does not look up cloud or dynamic nodes"
        return Blocked(cause, f"make its name resolve and list it in slurm.conf, or {USE_SSH}")
    if "all ports in range" in err:
        return Unreachable(f"other sruns on this host hold all of SrunPortRange; try again, widen it, or {USE_SSH}")
    # A node that refuses the connection has not read the request, so its release is not the cause.
    was_heard = "Task launch" in err and "onnection" not in err
    return (_newer_than_node(slurm, node) if was_heard else None) or Unreachable(said)
