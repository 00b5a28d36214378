# ruff: noqa: E501  (a table, one reason to a line)
import pytest

from slurm_gpuhealth.config.settings import Recovery
from slurm_gpuhealth.fleet.checkers import with_checker
from slurm_gpuhealth.fleet.doctor import Examined, drift
from slurm_gpuhealth.fleet.status import status_of
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.policy import checker, extra

NOW, HOUR = 1_800_000_000, 3600


def node(flags="IDLE", reason="", age=0, text="", **keys):
    keys = {"day": checker.day_of("n1", NOW - age), **keys} if keys else {}
    return NodeState("n1", frozenset(flags.split("+")), reason, extra=extra.merged(text, keys))


@pytest.mark.parametrize(
    ("state", "is_expected", "mode", "total"),
    [
        (node(mode="live"), True, "live", "ok"),
        (node(mode="live", age=HOUR - 1), True, "live", "ok"),
        (node(mode="live", age=25 * HOUR), True, None, "other"),
        (node(mode="paused", until="9" * 30), True, "paused", "warning"),
        (node(mode="dry-run", blind="nvml"), True, "dry-run", "other"),
        (node(mode="of a later release"), True, None, "other"),
        (node(text="rack 7"), True, None, "other"),
        (node(text="rack 7"), False, None, "ok"),
        (node("IDLE+POWERED_DOWN", mode="live", age=99 * HOUR), True, None, "ok"),
        (
            node("IDLE+DRAIN", "gpuhc: xid79 gpu1 fell off the bus; needs reboot", mode="paused"),
            True,
            "paused",
            "failure",
        ),
    ],
)
def test_what_the_extra_field_says_of_the_checker(state, is_expected, mode, total):
    status = with_checker(status_of(state), state, lambda name: is_expected, NOW)
    assert (status.mode, status.total) == (mode, total)


def test_a_finding_whose_figures_change_is_not_written_again():
    shown = {"would": "hot gpu3 88 C", "blind": ""}
    assert checker.steadied({"would": "hot gpu3 101 C", "blind": ""}, shown) == shown
    assert checker.steadied({"would": "hot gpu4 88 C", "blind": ""}, shown)["would"] == "hot gpu4 88 C"


@pytest.mark.parametrize(
    ("reason", "mode", "step"),
    [
        ("hot gpu3 95 C; needs retest", "live", "check the cooling and the power supply of gpu3; recovery is automatic"),
        ("ib mlx5_2/1 is down; waiting: x; needs retest", "live", "check the cable and the switch port of mlx5_2/1, then gpuhc requalify {node}"),
        ("xid119 gpu1 x; needs reset", "live", "none: recovery is automatic"),
        ("xid119 gpu1 x; needs reset", "paused", "gpuhc unpause {node}; recovery is automatic"),
        ("xid119 gpu1 x; needs reset", "broken", "fix the problems that gpuhc doctor {node} shows; recovery is automatic"),
        ("held: no repair is left; fault: xid79 gpu1 x; tried reboot; needs replacement", "live", "power it off, and reseat or replace gpu1, then gpuhc requalify --force {node}"),
        ("held: no test covers AMD GPUs; fault: amdgpu x; needs reboot", "live", "reboot it and test it with AMD's tools, then gpuhc resume {node}"),
        ("held: maintenance 0a: its command failed; needs gpuhc resume", "live", "read gpuhc history {node}, then run the same gpuhc maintain with --retry"),
        ("held: a; held: b; needs gpuhc resume", "paused", "gpuhc resume {node}, once for each of its 2 holds, when you are ready"),
        ("held: a; needs gpuhc resume", "dry-run", "set dry_run = false, then gpuhc resume {node}, when you are ready"),
    ],
)  # fmt: skip
def test_the_next_step_begins_with_the_cause_and_with_what_would_stop_the_command(reason, mode, step):
    state = node("IDLE+DRAIN", f"gpuhc: {reason}", mode=mode)
    assert status_of(state, lambda name: Recovery(auto=True)).next_step == step


def test_drift_is_judged_among_like_gpus_and_a_tie_names_both_sides():
    def drifting(*nodes):
        return [(name, finding.check) for name, finding in drift(dict(enumerate(nodes)))]

    h100, a100 = (
        Examined((), config="a", model="H100", driver="580"),
        Examined((), config="a", model="A100", driver="5"),
    )
    assert drifting(h100, h100, a100, Examined(())) == []
    assert drifting(h100, h100, a100._replace(config="b")) == [(2, "config")]
    assert drifting(h100._replace(vbios="1"), h100._replace(vbios="2")) == [(0, "vbios"), (1, "vbios")]
