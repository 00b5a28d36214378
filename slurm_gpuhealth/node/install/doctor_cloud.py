"""What `gpuhc doctor` says of a cloud that terminates drained nodes."""

from __future__ import annotations

from collections.abc import Iterator

from slurm_gpuhealth.checks.slurm_conf import advice
from slurm_gpuhealth.config.settings import Config
from slurm_gpuhealth.model.findings import Finding
from slurm_gpuhealth.node.runtime import cloud


def findings(config: Config) -> Iterator[Finding]:
    if config.cloud.terminates_drained is None and (sign := cloud.sign_of_parallelcluster(config)):
        summary = (
            f"{sign} shows AWS ParallelCluster, which terminates any idle drained node."
            " So gpuhc drains no healthy node for a test, and a faulty node is replaced before it can be repaired"
        )
        fix = (
            "set cloud.terminates_drained = true to accept that. To repair nodes instead, set terminate_drain_nodes ="
            " false in the head node's parallelcluster_clustermgtd.conf, and cloud.terminates_drained = false"
        )
        yield advice("cloud", summary, fix)
        if config.sweep.mode == "drain" and config.sweep.every:
            yield advice("cloud", "the sweep does not run, since it would drain the node", 'set sweep.mode = "job"')
