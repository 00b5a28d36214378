"""Give each line of one host to the readers of nvidia-smi, ibstat, Fabric Manager's log and job output."""

from __future__ import annotations

from contextlib import ExitStack

from slurm_gpuhealth.config.settings import Config
from slurm_gpuhealth.explain.fabric_manager import FABRIC_MANAGER, FabricManagerLog, shows_fabric_manager
from slurm_gpuhealth.explain.job_output import JobOutput
from slurm_gpuhealth.explain.limits import Budgets
from slurm_gpuhealth.explain.pasted import NVIDIA_SMI
from slurm_gpuhealth.explain.ports import IBSTAT, Ports, shows_ports
from slurm_gpuhealth.explain.prefixes import Line
from slurm_gpuhealth.explain.smi_links import Links, shows_links
from slurm_gpuhealth.explain.smi_query import Query, shows_a_query
from slurm_gpuhealth.explain.smi_table import Table, shows_a_table
from slurm_gpuhealth.model.findings import Finding


def shows_a_node_tool(text: str) -> bool:
    return any(shows(text) for shows in (shows_a_query, shows_a_table, shows_links, shows_ports, shows_fabric_manager))


class Tools:
    def __init__(self, config: Config, budgets: Budgets) -> None:
        self._query, self._table = Query(config, budgets), Table(config, budgets)
        self._links = Links(config, budgets, (self._query.with_mig, self._table.with_mig))
        self._ports = Ports(config, budgets)
        self.fabric_manager = FabricManagerLog(config, budgets)
        self.job = JobOutput()

    @property
    def kinds(self) -> set[str]:
        recognised = {
            NVIDIA_SMI: self._query.recognised or self._table.recognised or self._links.recognised,
            IBSTAT: self._ports.recognised,
            FABRIC_MANAGER: self.fabric_manager.recognised,
        }
        return {kind for kind, is_there in recognised.items() if is_there}

    @property
    def findings(self) -> list[Finding]:
        """The findings of nvidia-smi and ibstat, each once. A bug report can show one fault in several forms."""
        found = [
            finding for output in (self._query, self._table, self._links, self._ports) for finding in output.findings
        ]
        first: dict[tuple[str, str], Finding] = {}
        for finding in found:
            first.setdefault((finding.key, finding.summary), finding)
        return list(first.values())

    def line(self, text: str, line: Line) -> bool:
        """Return whether the line is a job's or Fabric Manager's, and so has no kernel message in it."""
        self.fabric_manager.line(text, line)
        is_of_a_job = self.job.line(text, line)
        if line.prefixed:
            self._query.interrupt()
            self._links.interrupt()
            return False
        self._query.line(text)
        self._table.line(text)
        self._links.line(text)
        self._ports.line(text)
        return is_of_a_job or shows_fabric_manager(text)

    def finish(self) -> None:
        with ExitStack() as each:  # so that one that passes a limit does not keep the others from their findings
            for output in (self._ports, self._links, self._table, self._query):
                each.callback(output.finish)
