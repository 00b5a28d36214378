"""What newer Slurm versions print, which the cluster of the other tests cannot show."""

import pytest

from slurm_gpuhealth.errors import SlurmError
from slurm_gpuhealth.fleet.status import status_of
from slurm_gpuhealth.slurm.client import gpus_in, parse_node
from slurm_gpuhealth.slurm.drain import DrainManager

SHOWN = """NodeName=gpu1 Arch=x86_64
   State={state} ThreadsPerCore=1
   Gres=gpu:h100:6(S:0-1),shard:gpu:64,gpu:2
   LastBusyTime=2026-01-02T03:04:05 ResumeAfterTime={timer}
   Reason=gpuhc: errors=3 [a@b]; needs reset [root@2026-01-02T03:04:05]
   Comment=State=IDLE ResumeAfterTime=2027
"""


def test_a_reason_keeps_its_own_brackets_and_loses_the_stamp():
    node = parse_node("gpu1", SHOWN.format(state="MIXED+DRAIN", timer="None"))
    assert (node.flags, node.resume_timer) == ({"MIXED", "DRAIN"}, False)
    assert node.gpus == 8
    assert node.reason == "gpuhc: errors=3 [a@b]; needs reset"


def test_a_stale_reason_on_a_node_in_service_is_not_shown():
    status = status_of(parse_node("gpu1", SHOWN.format(state="IDLE", timer="None")))
    assert (status.health, status.reason) == ("ok", None)


def test_a_resume_timer_is_cancelled_with_the_drain_and_the_drain_does_not_depend_on_that():
    class RejectsResumeAfter:
        def __init__(self):
            self.updates = []

        def update(self, name, *settings):
            self.updates.append(settings[2:])
            if settings[2:]:
                raise SlurmError("Update of this parameter is not supported")

        def node(self, name):
            return parse_node(name, SHOWN.format(state="IDLE+DRAIN", timer="2026-01-03T00:00:00"))

    slurm = RejectsResumeAfter()
    DrainManager(slurm, "gpu1").drain(slurm.node("gpu1"), "gpuhc: x")
    assert slurm.updates == [("ResumeAfter=-1",), ()]


@pytest.mark.parametrize(
    ("gres", "count"),
    [
        ("gpu:(null):3(IDX:0-1,5)", 3),
        ("gpu:a30:4(IDX:0,1-3),gpu:4090:2(IDX:4-5),shard:16", 6),
        ("gpu:8(S:0-1)", 8),
        ("(null)", 0),
    ],
)
def test_gpus_are_counted_with_or_without_a_type(gres, count):
    assert gpus_in(gres) == count
