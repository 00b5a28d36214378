"""What withholding a GPU needs of the node and of the site."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping

from slurm_gpuhealth import files
from slurm_gpuhealth.checks.slurm_conf import advice
from slurm_gpuhealth.errors import SlurmError
from slurm_gpuhealth.model.findings import Finding, Status
from slurm_gpuhealth.node.health.passive import known_gpus
from slurm_gpuhealth.node.jobs.environment import HookJob
from slurm_gpuhealth.node.runtime.context import Node
from slurm_gpuhealth.policy import extra, notes
from slurm_gpuhealth.slurm import placeholders
from slurm_gpuhealth.slurm.client import Slurm
from slurm_gpuhealth.slurm.conf import find_slurm_conf

_KEY = "isolation.gpus"


def why_not_on_this_node(node: Node) -> str | None:
    gpus = known_gpus(node)
    if len(gpus) < 2:
        return "the node has fewer than two GPUs"
    if any(gpu.mig_uuids for gpu in gpus):
        return "MIG is on"
    every_gpu = HookJob.from_environment({"SLURM_JOB_GPUS": ",".join(map(str, range(len(gpus))))})
    return None if every_gpu.gpus(node, gpus) else "gpuhc cannot tell from gres.conf which GPU a job has"


def _of_the_site(node: Node, settings: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    conf = find_slurm_conf(node.config.paths.slurm_conf) or ""
    cgroups = files.read_text(os.path.join(os.path.dirname(conf), "cgroup.conf")) or ""
    if "cgroup" not in settings.get("taskplugin", "") or not re.search(r"(?im)^\s*ConstrainDevices=yes", cgroups):
        yield "a job can still open a withheld GPU", "use task/cgroup, with ConstrainDevices=yes in cgroup.conf"
    if settings.get("selecttype") == "select/linear":
        yield "jobs get whole nodes, so no GPU can be withheld", "use select/cons_tres, or turn isolation.gpus off"
    if "alloc" not in settings.get("prologflags", "").lower():
        yield "a job that is given a withheld GPU is refused only when a step starts", "add Alloc to PrologFlags"
    if re.search(r"\b(shard|mps)\b", settings.get("grestypes", "")):
        yield "withholding is untested with shards and MPS", "turn isolation.gpus off on such nodes"


def findings(node: Node) -> Iterator[Finding]:
    """Yield what `gpuhc doctor` says of this setting."""
    if not node.config.isolation.gpus or not known_gpus(node):
        return
    if why := why_not_on_this_node(node):
        yield advice(_KEY, f"has no effect here, as {why}", "turn isolation.gpus off for this node")
    slurm = Slurm.for_command(node.config)
    try:
        state = slurm.node(node.name)
        yield from (advice(_KEY, *problem) for problem in _of_the_site(node, slurm.settings()))
    except SlurmError:
        return  # the check of slurm.conf reports that
    if not extra.has_room(state.extra):
        yield advice(_KEY, f"has no effect here, as {notes.NO_ROOM}", "clear that field, or make it a JSON object")
    if problem := placeholders.why_refused(slurm, state, node.config.isolation.sbatch_options):
        fix = "give root an account and a partition that shares nodes, in isolation.sbatch_options"
        yield advice(_KEY, f"Slurm would refuse the placeholder job: {problem}", fix, Status.FAILURE)
