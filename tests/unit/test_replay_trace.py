import json

import pytest

from benchmarks import replay_trace as replay
from slurm_gpuhealth.config.settings import Recovery

FAN, LOST = ("Fan", "Redundancy Lost"), ("GPU", "GPU Lost")
# Made up. It ends on day 200, so its second half begins on day 100.
FAULTS = [
    ("a", 100, 101, FAN),
    ("a", 101.01, 102, FAN),  # the same repair, logged twice
    ("a", 110, 110, FAN),  # lasts no time
    ("a", 120, 121, FAN),  # the third in 28 days, and another follows
    ("a", 130, 131, FAN),  # the third in 28 days, and none follows
    ("b", 10, 11, FAN),
    ("b", 50, 51, FAN),
    ("b", 100.2, 105, LOST),  # the third ever, and none follows
    ("c", 100.4, 104, FAN),  # the third node out at once
    ("c", 103, 103.5, FAN),  # overlaps
    ("d", 180, 181, FAN),  # too near the end to judge, though another follows
    ("d", 190, 200, FAN),
]
EVENTS = [
    {"node_id": node, "event_time": time, "event_type": kind, "fault_type": {"Class": what[0], "Desc": what[1]}}
    for node, start, end, what in FAULTS
    for time, kind in ((end, "fault_end"), (start, "fault_start"))
]


def test_the_report_of_a_tiny_trace(tmp_path, capsys):
    (tmp_path / "trace.json").write_text(json.dumps(EVENTS))
    replay.main([str(tmp_path / "trace.json"), "--nodes", "100"])
    head, everything, labelled = capsys.readouterr().out.split("Held back")
    assert "12 faults make 10 incidents (1 conclusive) in 200 days" in head
    assert "| 1% | 2 | 0/2 (0%) | 1/8 (12%) |" in everything and "| 5% | 5 | 0/2 (0%) | 0/8 (0%) |" in everything
    assert "| 1% | 2 | 0/2 (0%) | 0/8 (0%) |" in labelled
    assert "| Default: 3 in 28 days | 0.00 | 1/2 (50%) | 1/3 (33%) |" in labelled
    assert "| Plain count: 3 ever | 0.00 | 1/3 (33%) | 1/3 (33%) |" in labelled


def test_tuning_sees_nothing_of_the_second_half():
    outages = replay.incidents(replay.faults(EVENTS), gap=0)
    assert [case.outage.start for case in replay.cases(outages, 0, 125, False)] == [10, 50]
    assert replay.score(replay.windowed(Recovery()), replay.cases(outages, 0, 125, False)).flagged == 0


def test_a_node_that_was_held_back_takes_the_next_free_place():
    first, waits, behind_it, later = (replay.Outage(*days, "", False) for days in ((0, 2), (1, 5), (3, 4), (5, 6)))
    assert replay.held_back([first, waits, behind_it, later], 1) == [waits, behind_it]


@pytest.mark.parametrize("text", ["", "[]", "[{}]", "3"])
def test_a_file_that_is_no_trace_is_named(tmp_path, capsys, text):
    (tmp_path / "trace.json").write_text(text)
    with pytest.raises(SystemExit):
        replay.main([str(tmp_path / "trace.json")])
    assert "trace.json is not a fault trace" in capsys.readouterr().err
