"""Cases small enough to check by hand. Times are in hours, and a node has 8 GPUs."""

import json

import pytest
from pytest import approx

from benchmarks import savings
from benchmarks.backfill import Job, Scheduler
from benchmarks.fault_costs import Cluster, Fault, Site

PLAIN = Site(restart=0, requeue_delay=0, replace_delay=0, sweep_every=1e9)
WITHHOLD = PLAIN._replace(withhold=True)
SWEEP = PLAIN._replace(sweep_every=10, sweep_retry=1, test=0.5, preempt_delay=0.01, hand_back_delay=0.02)


def replay(site, nodes, jobs, faults=(), until=200):
    return Cluster(nodes, site, until).replay([Job(*job) for job in jobs], faults)


def test_a_job_backfills_only_if_it_does_not_delay_the_first_in_the_queue():
    scheduler = Scheduler(2)
    jobs = running, wide, long, short = Job(0, 1, 8, 10), Job(0, 2, 8, 1), Job(0, 1, 8, 11), Job(0, 1, 8, 10)
    for rank, job in enumerate(jobs):
        scheduler.submit(job, rank)
    assert [run.job for run in scheduler.schedule(0)] == [running, short]
    assert scheduler.queue == [wide, long]


def test_a_long_job_backfills_on_a_node_that_the_first_in_the_queue_does_not_need():
    # The job of 3 nodes starts at 10 either way, so only it waits.
    assert replay(PLAIN, 4, [(0, 2, 8, 10), (0, 3, 8, 1), (0, 1, 8, 99)]).mean_wait == approx(10 / 3)


def test_the_first_in_the_queue_is_planned_again_after_a_job_has_gone_ahead_of_it():
    scheduler = Scheduler(3)
    for rank, job in enumerate([Job(0, 1, 8, 10), Job(0, 3, 8, 1), long := Job(0, 1, 8, 15)]):
        scheduler.submit(job, rank)
    assert len(list(scheduler.schedule(0))) == 1
    scheduler.submit(requeued := Job(0, 1, 8, 20), -1)
    assert [run.job for run in scheduler.schedule(0)] == [requeued, long]


def test_a_drained_node_idles_seven_gpus_beside_a_long_job_and_withholding_idles_one():
    jobs, faults = [(0, 1, 1, 110), (11, 1, 6, 50)], [Fault(10, 0, repair=2, gpu=3)]
    drained, withheld = (replay(site, 1, jobs, faults) for site in (PLAIN, WITHHOLD))
    assert (drained.lost, drained.draining, drained.mean_wait) == (700, 700, (112 - 11) / 2)
    assert (withheld.lost, withheld.withheld, withheld.mean_wait) == (100, 100, 0)
    assert drained.repair == withheld.repair == 16


def test_no_job_gets_the_withheld_gpu():
    assert replay(WITHHOLD, 1, [(0, 1, 1, 110), (11, 1, 7, 1)], [Fault(10, 0, 2, gpu=3)]).mean_wait == (112 - 11) / 2


def test_withholding_loses_when_it_lets_a_long_job_in_and_then_drains():
    jobs, faults = [(0, 1, 1, 12), (11, 1, 1, 100)], [Fault(10, 0, 0, gpu=3)]
    assert replay(PLAIN, 1, jobs, faults).lost == 7 * 2
    costs = replay(WITHHOLD._replace(max_withheld=20), 1, jobs, faults)
    assert (costs.withheld, costs.draining, costs.timed_out) == (20, 7 * (111 - 30), 1)


def test_a_second_fault_drains_a_node_with_a_withheld_gpu():
    costs = replay(WITHHOLD, 1, [(0, 1, 1, 110)], [Fault(10, 0, 1, gpu=3), Fault(30, 0, 1, gpu=4)])
    assert (costs.withheld, costs.draining, costs.timed_out) == (20, 7 * 80, 0)


@pytest.mark.parametrize(
    ("jobs", "gpu", "redone"),
    [([(0, 1, 1, 50), (0, 1, 2, 50)], None, 1.5), ([(0, 1, 8, 50)], 3, 4), ([], 3, 0)],
    ids=["a fault of the whole node", "no other job", "an idle node"],
)
def test_nothing_is_withheld(jobs, gpu, redone):
    costs = replay(WITHHOLD, 1, jobs, [Fault(10.5, 0, 2, gpu)])
    assert (costs.withholdings, costs.lost, costs.redone) == (0, redone, redone)


def test_a_memory_fault_ruins_only_the_job_on_that_gpu():
    costs = replay(WITHHOLD, 1, [(0, 1, 1, 50), (0, 1, 2, 50)], [Fault(10.5, 0, 2, gpu=2)])
    assert (costs.redone, costs.stalled, costs.withholdings) == (2 * 0.5, 0, 1)


def test_a_fault_during_a_repair_lengthens_it():
    assert replay(PLAIN, 1, [(2, 1, 1, 1)], [Fault(1, 0, 5), Fault(3, 0, 4)]).mean_wait == 10 - 2


def test_a_restart_that_is_cut_short_costs_only_the_part_that_took_place():
    costs = replay(PLAIN._replace(restart=0.5), 1, [(0, 1, 8, 50)], [Fault(10, 0, 0), Fault(10.25, 0, 0)])
    assert costs.redone == 8 * (0.25 + 0.5)


def test_a_spare_ends_the_stall_and_costs_its_idle_time():
    job = [(0, 2, 8, 50)]
    requeued = replay(PLAIN, 2, job, [Fault(10.5, 1, 20)], until=100)
    assert (requeued.lost, requeued.stalled) == (16 * 0.5, 16 * 20)
    replaced = replay(PLAIN._replace(spares=1), 3, job, [Fault(10.5, 1, 20)], until=100)
    # The repaired node refills the pool, so there is a spare for all but 20 hours.
    assert (replaced.redone, replaced.spares, replaced.stalled) == (16 * 0.5, 8 * 80, 0)


def test_with_no_spare_left_a_job_is_requeued():
    costs = replay(PLAIN._replace(spares=1), 3, [(0, 2, 8, 50)], [Fault(10, 1, 20), Fault(15, 2, 25)])
    assert costs.stalled == 16 * (40 - 15)  # the first node to return goes to the pool


def test_a_requeued_job_keeps_its_place_unless_told_otherwise():
    jobs, faults = [(0, 1, 8, 50), (1, 1, 8, 7)], [Fault(10, 0, 2)]
    assert replay(PLAIN, 1, jobs, faults).stalled == 8 * 2
    assert replay(PLAIN._replace(requeue_last=True), 1, jobs, faults).stalled == 8 * (2 + 7)


def test_only_a_gap_test_runs_while_a_job_waits_and_so_finds_a_fault_in_time():
    # Node 1 is idle until hour 20, and is due for its test at hour 10.
    jobs, faults = [(0, 1, 8, 20), (0, 2, 8, 20)], [Fault(25.5, 1, 1, warning=24)]
    drain, gaps = (replay(SWEEP._replace(gaps=gaps), 2, jobs, faults, until=15) for gaps in (False, True))
    assert (drain.tests, drain.found, drain.lost) == (0, 0, 16 * 0.5)
    assert (gaps.tests, gaps.found, gaps.lost) == (1, 1, 0)


def test_a_test_finds_no_fault_that_has_not_begun():
    assert replay(SWEEP, 1, [], [Fault(25, 0, 1, warning=14)], until=15).found == 0


@pytest.mark.parametrize(("gaps", "delay"), [(True, 0.01), (False, 0.02)])
def test_a_preempted_test_delays_the_job_and_proves_nothing(gaps, delay):
    costs = replay(SWEEP._replace(gaps=gaps), 1, [(10.25, 1, 4, 9)], [Fault(30, 0, 1, warning=24)], until=15)
    assert (costs.tests, costs.found, costs.lost) == (0, 0, approx(4 * delay))


def events(*faults):
    return [
        {"node_id": node, "event_time": time, "event_type": kind, "fault_type": {"Class": group, "Desc": what}}
        for node, start, end, group, what in faults
        for time, kind in ((start, "fault_start"), (end, "fault_end"))
    ]


TRACE = events(
    ("a", 1, 2, "GPU", savings.MEMORY),
    ("b", 1, 2, "GPU", savings.MEMORY),
    ("b", 1.5, 3, "GPU", "GPU Lost"),
    ("c", 2, 3, "GPU", "GPU xid Error"),
    ("d", 3, 4, savings.FOUND_BY_A_TEST, "Unknown Error"),
)


def test_only_an_incident_of_memory_faults_alone_can_be_withheld():
    assert savings.read_incidents(TRACE) == [
        (24, "a", 24, True, False),
        (24, "b", 48, False, False),
        (48, "c", 24, False, False),
        (72, "d", 24, False, True),
    ]


def test_a_round_of_seeds_replays_every_fault_once():
    trace = savings.read_incidents(TRACE)
    drawn = [fault for seed in range(8, 16) for fault in savings.draw_faults(trace, 50, seed, 1)]
    assert sorted((fault.time, fault.repair) for fault in drawn) == [(one.time, one.repair) for one in trace]


@pytest.mark.parametrize(
    ("saved", "verdict"),
    [([0, 0], "no effect"), ([4, 6], "saves"), ([-4, -6], "loses"), ([1, 5], "within noise")],
)
def test_the_verdict(saved, verdict):
    assert savings.verdict(saved) == verdict


def test_a_run_repeats_and_reports_a_loss_as_a_loss(tmp_path, capsys):
    (tmp_path / "trace.json").write_text(json.dumps(TRACE), encoding="utf-8-sig")
    outputs = []
    for _ in range(2):
        savings.main([str(tmp_path / "trace.json"), "--seeds", "2"])
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1]
    assert "| loses: -" in next(line for line in outputs[0].splitlines() if line.startswith("| replace"))


@pytest.mark.parametrize(
    ("text", "options", "error"),
    [
        ("[]", [], "is not a fault trace"),
        ("{", [], "is not a fault trace"),
        ("[]", ["--load", "85"], "from 0.01 to 0.95"),
    ],
)
def test_bad_input_is_refused(tmp_path, capsys, text, options, error):
    (tmp_path / "trace.json").write_text(text)
    with pytest.raises(SystemExit):
        savings.main([str(tmp_path / "trace.json"), *options])
    assert error in capsys.readouterr().err
