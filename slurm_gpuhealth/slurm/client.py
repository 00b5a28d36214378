"""Slurm's commands, and the parsing of what they print.

The calls differ greatly in what they cost the controller. `sinfo -n NODE` fetches one node, and `squeue -j JOB` one
job. Any other `sinfo`, and `scontrol show node`, fetch every node, and any other `squeue` fetches every job. Slurm has
no call that counts drained nodes or waiting jobs without sending them all.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from slurm_gpuhealth import process
from slurm_gpuhealth.config.nodelist import NodeList
from slurm_gpuhealth.config.settings import Config, Paths
from slurm_gpuhealth.errors import ProgramError, SlurmError
from slurm_gpuhealth.model.deadline import Deadline
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.model.text import one_line
from slurm_gpuhealth.slurm.conf import slurm_env
from slurm_gpuhealth.slurm.local_jobs import local_jobs

if TYPE_CHECKING:
    from slurm_gpuhealth.slurm.fallback_notice import Logging
    from slurm_gpuhealth.slurm.pyslurm_reader import PyslurmReader

T = TypeVar("T")

_OTHER_PLACES = ("/opt/slurm/bin", "/opt/slurm/current/bin", "/cm/shared/apps/slurm/current/bin")
# Separators that no reason holds; "|" and newlines are both allowed in one.
FIELD, RECORD = "\x1f", "\x1e"
_CALL_LIMIT = 60
# Suspended jobs count: they hold GPU memory while their node shows IDLE.
ON_A_NODE = ("RUNNING", "COMPLETING", "CONFIGURING", "SUSPENDED", "STOPPED")
_NODE_FIELDS = ("NodeList", "StateComplete", "PartitionName", "Gres", "TimeStamp", "Extra", "Comment", "Reason")
_FIRST_WITH_TIMERS = "23.02"


def _without_brackets(gres: str) -> str:
    return re.sub(r"\([^)]*\)", "", gres.strip())


def gpus_in(gres: str) -> int:
    """Count the GPUs in a Gres or GresUsed list. GresUsed can show GPUs without a type as gpu:(null):2(IDX:0,3)."""
    return sum(map(int, re.findall(r"(?:^|,)gpu(?::[^:,(]*)*:([0-9]+)(?=$|[,(])", _without_brackets(gres))))


def _any_in_use(gres_used: str) -> bool:
    """Read a list such as gpu:h100:2(IDX:0,3),shard:0."""
    return bool(re.search(r":[1-9][0-9]*[KMGTP]?(?=$|,)", _without_brackets(gres_used)))


def _features(text: str) -> tuple[str, ...]:
    return tuple(sorted(name for name in text.strip().split(",") if name not in ("", "(null)")))


def _count(text: str) -> int:
    return int(text) if text.strip().isdecimal() else 0


def parse_node(name: str, text: str) -> NodeState:
    """Read `scontrol show node`, which puts the state and the reason on lines of their own."""
    state = re.search(r"^ +State=(\S+)", text, re.MULTILINE)
    if not state:
        raise SlurmError(f"scontrol show node {name} printed no state")
    reason = re.search(r"^ +Reason=(.*?)(?: \[[^\[\]]*@[^\[\]]*\])?$", text, re.MULTILINE)
    timer = re.search(r"\bResumeAfterTime=[0-9]", text[: reason.start()] if reason else text)
    listed = re.search(r"^ +Partitions=(\S+)", text, re.MULTILINE)
    partitions = tuple(listed[1].split(",")) if listed else ()
    gres = re.search(r"^ +Gres=(.*)", text, re.MULTILINE)
    gpus = gpus_in(gres[1]) if gres else 0
    address = next(iter(re.findall(r"^ +NodeAddr=(\S+)", text, re.MULTILINE)), name)
    comment = next(iter(re.findall(r"^ +Comment=(.*)", text, re.MULTILINE)), "").strip()
    extra = next(iter(re.findall(r"^ +Extra=(.*)", text, re.MULTILINE)), "").strip()
    why = reason[1] if reason else ""
    used = next(iter(re.findall(r"^ +GresUsed=(.*)", text, re.MULTILINE)), "")
    node = NodeState(name, parse_flags(state[1]), why, bool(timer), gpus, partitions, address, comment, extra=extra)
    features, cpus, memory = (
        next(iter(re.findall(rf"\b{key}=(\S*)", text)), "") for key in ("AvailableFeatures", "CPUTot", "RealMemory")
    )
    return node._replace(
        gres_used=_any_in_use(used), features=_features(features), cpus=_count(cpus), memory=_count(memory)
    )


def parse_nodes(text: str, with_features: bool = False) -> dict[str, NodeState]:
    """Read sinfo's records of `_NODE_FIELDS`. `with_features` says that the features come before those."""
    nodes: dict[str, NodeState] = {}
    for whole in text.split(RECORD):
        listed, _, record = whole.partition(FIELD) if with_features else ("", "", whole)
        if record.count(FIELD) < 7:
            continue
        features = _features(listed)
        names, state, partition, gres, stamp, extra, comment, reason = map(str.strip, record.split(FIELD, 7))
        gpus, extra = gpus_in(gres), "" if extra == "(null)" else extra
        flags, reason = parse_flags(state), "" if reason == "none" else reason
        since, comment = int(stamp) if stamp.isdecimal() else None, "" if comment == "(null)" else comment
        alike = NodeState("", flags, reason, gpus=gpus, comment=comment, since=since, extra=extra, features=features)
        for name in NodeList(names).names() if names and names != "n/a" else ():
            partitions = (*(nodes[name].partitions if name in nodes else ()), partition)
            nodes[name] = alike._replace(name=name, partitions=partitions)
    return nodes


def _parse_listed_node(name: str, text: str) -> NodeState | None:
    """Read sinfo's records of one node, which begin with four fields more than `parse_nodes` reads."""
    records = [record.split(FIELD, 4) for record in text.split(RECORD) if record.count(FIELD) > 4]
    for address, used, cpus, memory, rest in records:
        if name in parse_nodes(rest, with_features=True):
            state = parse_nodes(RECORD.join(record[4] for record in records), with_features=True)[name]
            state = state._replace(cpus=_count(cpus), memory=_count(memory))
            # `scontrol show node` gives only the first line of a text, and the two must agree.
            reason, comment, extra = (whole.partition("\n")[0] for whole in (state.reason, state.comment, state.extra))
            state = state._replace(reason=reason, comment=comment.strip(), extra=extra.strip(), since=None)
            return state._replace(address=address.strip(), gres_used=_any_in_use(used))
    return None


def may_be_stale(state: NodeState) -> bool:
    """Whether a reading of a single node may be wrong in saying MIXED.

    Slurm derives MIXED from a count of CPUs that it updates for a read of all nodes and for a round of health
    checks, but not for a read of one. Until then MIXED hides IDLE, and also DOWN, which always has a reason.
    """
    if "MIXED" not in state.flags:
        return False
    has_jobs = state.gres_used or "COMPLETING" in state.flags or local_jobs(state.name)
    return not has_jobs or bool(state.reason and not state.drained)


def parse_flags(state: str) -> frozenset[str]:
    return frozenset(flag.rstrip("*~#!%$@^-") for flag in state.upper().split("+"))


def wants_nodes(reasons: Iterable[str]) -> bool:
    """Whether any of these pending reasons means that a job waits for nodes.

    squeue joins the reasons of an array's tasks with commas.
    """
    return any(re.search(r"(^|,)(Resources|ReqNodeNotAvail|Nodes required)", reason) for reason in reasons)


def output_format(*fields: str) -> str:
    """Return the value of -O that makes sinfo or squeue print these fields whole, separated by FIELD and RECORD."""
    return ",".join(f"{field}:{FIELD}" for field in fields[:-1]) + f",{fields[-1]}:{RECORD}"


def parse_records(text: str, fields: int) -> list[list[str]]:
    """Read what sinfo or squeue prints for an `output_format` of that many fields. The last may hold a user's text."""
    records = ([field.strip() for field in record.split(FIELD, fields - 1)] for record in text.split(RECORD))
    return [record for record in records if len(record) == fields]


def list_job(call: Callable[..., str], job: int | str, *options: str) -> str:
    """Return what squeue prints of one job, or "" if Slurm does not know it, which squeue reports as an error."""
    try:
        return call("squeue", *options, "-j", str(job))
    except SlurmError as error:
        if "Invalid job id" in str(error):
            return ""
        raise


def _problem(name: str, lines: Sequence[str]) -> str:
    last = next((line for line in lines if line.startswith("Error creating")), lines[-1])
    if hidden := re.search(r"slurm_load_(node|partition).*permission denied", last):
        kind = f"{hidden[1]}s"
        return f"slurm.conf has PrivateData={kind}, so only root and Slurm's operators can see the {kind}; use sudo"
    return f"{name} failed: {one_line(last)}"


def _from_json(fields: list[Any]) -> NodeState:
    state = NodeState(*fields)
    return state._replace(
        flags=frozenset(state.flags), partitions=tuple(state.partitions), features=tuple(state.features)
    )


class Slurm:
    """Runs Slurm's commands.

    The commands inherit `lock_fds`, so that a command whose caller was killed cannot overwrite a later decision.
    """

    def __init__(self, paths: Paths, deadline: Deadline | None = None, lock_fds: Sequence[int] = ()) -> None:
        self._paths, self._deadline, self._lock_fds = paths, deadline, lock_fds
        self._pyslurm: PyslurmReader | None = None
        self.with_features = False  # whether `nodes` reads the features
        self.listed: dict[str, NodeState] = {}  # the nodes that `nodes` has returned, as they were last

    @classmethod
    def for_node(cls, node: Logging, deadline: Deadline | None = None, lock_fds: Sequence[int] = ()) -> Slurm:
        """Return the configured client for a hook or a process that it starts. A fallback from pyslurm is logged."""
        slurm = cls(node.config.paths, deadline, lock_fds)
        if node.config.slurm.client == "pyslurm":
            from slurm_gpuhealth.slurm.fallback_notice import to_log

            slurm._use_pyslurm(lambda line: to_log(node, line))
        return slurm

    @classmethod
    def for_command(
        cls, config: Config, deadline: Deadline | None = None, report: Callable[[str], None] | None = None
    ) -> Slurm:
        """Return the configured client for a command. A fallback from pyslurm goes to `report`, or else to stderr."""
        slurm = cls(config.paths, deadline)
        if config.slurm.client == "pyslurm":
            from slurm_gpuhealth.slurm.fallback_notice import to_stderr

            slurm._use_pyslurm(report or to_stderr)
        return slurm

    def _use_pyslurm(self, report: Callable[[str], None]) -> None:
        from slurm_gpuhealth.slurm.pyslurm_reader import PyslurmReader

        self._pyslurm = PyslurmReader(self._paths.pyslurm, self._env, self._release, report)

    def _release(self) -> str:
        found = re.search(r"[0-9]+\.[0-9]+", self.call("scontrol", "--version"))
        return found[0] if found else "of an unknown release"

    def _command(self, name: str) -> str:
        configured = self._paths.slurm_bin and os.path.join(self._paths.slurm_bin, name)
        try:
            return process.find_program(name, configured, _OTHER_PLACES)
        except ProgramError as error:
            raise SlurmError(f"{error}; set paths.slurm_bin to the folder that holds it") from None

    def _env(self) -> dict[str, str]:
        return process.clean_env(SLURM_TIME_FORMAT="%s", **slurm_env(self._paths.slurm_conf))

    def _limit(self) -> Deadline:
        return self._deadline.within(_CALL_LIMIT) if self._deadline else Deadline.after(_CALL_LIMIT)

    def read(self, question: Sequence[str], convert: Callable[[Any], T], by_command: Callable[[], T]) -> T:
        """Ask `pyslurm_child` and convert its answer if pyslurm is in use. Otherwise call `by_command`."""
        return self._pyslurm.read(question, convert, by_command, self._limit()) if self._pyslurm else by_command()

    def call(self, name: str, *args: str) -> str:
        try:
            code, out, err = process.run([self._command(name), *args], self._limit(), self._env(), self._lock_fds)
        except ProgramError as error:
            raise SlurmError(str(error)) from None
        if code is None:
            raise SlurmError(f"{name} did not answer in time; is slurmctld up?")
        if code:
            raise SlurmError(_problem(name, (err.strip() or out.strip() or f"exit {code}").splitlines()))
        return out

    def node(self, name: str) -> NodeState:
        """Return one node, at a cost that hardly grows with the cluster. Its resume timer is not read."""

        def by_command() -> NodeState:
            columns = output_format("NodeAddr", "GresUsed", "CPUs", "Memory", "Features", *_NODE_FIELDS)
            state = _parse_listed_node(name, self.call("sinfo", "-n", name, "--local", "-a", "-h", "-O", columns))
            # sinfo says nothing of a node that is unknown, or in no partition.
            return self.shown_node(name) if state is None or may_be_stale(state) else state

        return self.read(("node", name), _from_json, by_command)

    def shown_node(self, name: str) -> NodeState:
        """Return one node as scontrol shows it. scontrol fetches every node for that."""
        return parse_node(name, self.call("scontrol", "--local", "-a", "-d", "show", "node", name))

    def has_resume_timers(self) -> bool:
        return self._release() >= _FIRST_WITH_TIMERS

    def nodes(self, *, with_gpus: bool = True) -> dict[str, NodeState]:
        """Return every node that is in a partition, in one call.

        Without -N, sinfo folds like nodes, which is faster. Features keep nodes apart, so they are read only if needed.
        Counting the GPUs makes sinfo a third slower.
        """
        features = ("Features",) if self.with_features else ()
        columns = output_format(*features, *_NODE_FIELDS)
        command = ("sinfo", "--local", "-a", "-h", "-e", "-O", columns if with_gpus else columns.replace(",Gres:", ""))
        found = self.read(
            ("nodes", *features),
            lambda listed: {state.name: state for state in map(_from_json, listed)},
            lambda: parse_nodes(self.call(*command), self.with_features),
        )
        self.listed.update(found)
        return found

    def size(self) -> int:
        """Count the nodes that are in a partition, without fetching them."""
        shown = self.call("scontrol", "--local", "-a", "show", "partition")
        lists = re.findall(r"^ +Nodes=(\w\S*)", shown, re.MULTILINE)
        return len({name for names in lists for name in NodeList(names).names()})

    def gpu_counts(self) -> dict[str, int]:
        """Return the GPU GRES count of each node that is in a partition."""
        return {name: state.gpus for name, state in self.nodes().items()}

    def jobs_on(self, name: str) -> list[int]:
        """Return the node's jobs. squeue fetches every job for that, so on the node use `node.jobs.present`."""

        def by_command() -> list[int]:
            listed = self.call("squeue", "--local", "-a", "-h", "-w", name, "-t", ",".join(ON_A_NODE), "-o", "%A")
            return [int(word) for word in listed.split() if word.isdecimal()]

        return sorted(self.read(("jobs_on", name), list, by_command))

    def settings(self) -> dict[str, str]:
        """Return slurm.conf as the controller has it. Keys are in lower case, and an unset value is empty."""
        found: dict[str, str] = {}
        for key, value in re.findall(
            r"^(\w+)(?:\[\d+\])? *= ?(.*)", self.call("scontrol", "show", "config"), re.MULTILINE
        ):
            value = "" if value.strip() == "(null)" else value.strip()  # noqa: PLW2901
            found[key.lower()] = "\n".join(filter(None, (found.get(key.lower()), value)))  # Prolog[0], Prolog[1]
        return found

    def aliases(self) -> list[str]:
        """Return the names of the nodes that slurm.conf puts on this host."""
        return self.call("scontrol", "show", "aliases").split()

    def slurmd_uid(self) -> int:
        found = re.search(r"\((\d+)\)", self.settings().get("slurmduser", ""))
        return int(found[1]) if found else 0

    def update(self, name: str, *settings: str) -> None:
        # One node a call: given a list, scontrol changes the nodes that it can and still fails.
        self.call("scontrol", "update", f"NodeName={name}", *settings)

    def jobs_wait_for(self, state: NodeState) -> bool:
        """Whether a job in one of the node's partitions is pending because it lacks nodes."""
        if not state.partitions:
            return False
        partitions = ",".join(state.partitions)
        command = ("squeue", "--local", "-a", "-h", "-p", partitions, "-t", "PENDING", "-o", "%r")
        question = ("jobs_wait_for", *state.partitions)
        return self.read(question, bool, lambda: wants_nodes(self.call(*command).splitlines()))

    def reserve(self, name: str, node: str) -> None:
        """Reserve the node for one minute, ignoring its jobs and other reservations."""
        terms = ["StartTime=now", "Duration=1", f"Users={os.geteuid()}", "Flags=IGNORE_JOBS,OVERLAP"]
        self.call("scontrol", "create", "reservation", f"ReservationName={name}", f"Nodes={node}", *terms)

    def release(self, name: str) -> None:
        self.call("scontrol", "delete", f"ReservationName={name}")

    def reboot(self, name: str) -> None:
        # With ASAP or nextstate, some Slurm versions drop the drain.
        self.call("scontrol", "reboot", name)

    def start(
        self, name: str, args: Sequence[str], variables: Mapping[str, str], user: process.User | None = None
    ) -> process.Child:
        """Start one of Slurm's commands, with these variables added to its environment, and do not wait for it."""
        return process.Child([self._command(name), *args], self._env() | dict(variables), user=user)
