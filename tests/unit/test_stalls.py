"""The rules that tell a stalled job from the healthy ones that look like it."""

import pytest

from slurm_gpuhealth.fleet.job import runs
from slurm_gpuhealth.model.traffic import GpuTraffic, ProcessWork, Traffic
from slurm_gpuhealth.node.jobs import admin_comment
from slurm_gpuhealth.policy import stalls
from slurm_gpuhealth.policy.progress import advanced, looks_stalled, restarted
from slurm_gpuhealth.policy.stalls import Look, Stall
from slurm_gpuhealth.sim.nvml_answers import WORK

AFTER = 600
TRAINS, WAITS = "training training", "spinning spinning"


def after(*phases, gpm=True, past=None):
    """Return the progress after these phases. Each has its seconds, what each GPU does, and any network MiB/s."""
    for seconds, doing, *network in phases:
        gpus = [
            GpuTraffic(f"GPU-{n}", busy, memory, nvlink, tensor if gpm else None, watts, [100 + n])
            for n, (busy, memory, tensor, nvlink, watts) in enumerate(WORK[word] for word in doing.split())
        ]
        for _ in range(seconds // 10):
            past = advanced(past, Traffic((past.seen if past else 0) + 10, 10, gpus, *network))
    return past


@pytest.mark.parametrize("gpm", [True, False])
@pytest.mark.parametrize("doing", [WAITS, "resting spinning"])
def test_a_job_that_worked_and_now_only_spins_looks_stalled_at_the_set_time(doing, gpm):
    nearly = after((300, TRAINS, 40_000), (AFTER - 10, doing, 0.5), gpm=gpm)
    assert not looks_stalled(nearly, AFTER)
    assert looks_stalled(after((10, doing, 0.5), gpm=gpm, past=nearly), AFTER)


@pytest.mark.parametrize("gpm", [True, False])
@pytest.mark.parametrize(
    "phases",
    [
        pytest.param([(3600, TRAINS)], id="training"),
        pytest.param([(300, TRAINS), (3600, "evaluating spinning")], id="evaluation"),
        pytest.param([(300, TRAINS, 40_000), (3600, "resting spinning", 200)], id="checkpoint-over-the-fabric"),
        pytest.param([(30, TRAINS), (3600, "resting spinning")], id="compiling-at-the-start"),
        pytest.param([(300, TRAINS), (3600, "resting resting")], id="idle-server"),
        pytest.param([(300, TRAINS), (3000, WAITS), (10, TRAINS), (3600, WAITS)], id="server-that-waited-before"),
        pytest.param([(300, TRAINS), (3600, "calculating calculating")], id="kernel-without-memory-traffic"),
        pytest.param([(300, TRAINS), *[(500, WAITS), (10, TRAINS)] * 3, (500, WAITS)], id="pipeline-bubbles"),
        pytest.param([(300, TRAINS), (3600, "resting resting"), (60, WAITS)], id="barrier-after-a-cpu-stage"),
    ],
)
def test_a_healthy_job_does_not_look_stalled(phases, gpm):
    assert not looks_stalled(after(*phases, gpm=gpm), AFTER)


def test_little_traffic_is_judged_against_the_jobs_own():
    def trickle(past):
        for _ in range(AFTER // 10):
            past = advanced(past, Traffic(past.seen + 10, 10, [GpuTraffic("GPU-0", 100, 1, 0, 0, 130)]))
        return looks_stalled(past, AFTER)

    assert trickle(after((300, "training"))) and not trickle(after((300, "evaluating")))


def test_time_in_which_a_job_was_suspended_or_unwatched_is_neither_stall_nor_pause():
    waited = after((300, TRAINS), (7200, WAITS))
    resumed = restarted(waited, waited.seen)
    assert not looks_stalled(resumed, AFTER)
    assert looks_stalled(after((10, TRAINS), (AFTER, WAITS), past=resumed), AFTER)
    much_later = Traffic(waited.seen + 7200, 10, [GpuTraffic("GPU-0", 100, 0, 0, 0, 130)])
    assert not looks_stalled(advanced(waited, much_later), AFTER)


def test_an_unused_context_on_the_first_gpu_does_not_change_whose_gpu_spins():
    def waiting(first, second):
        gpus = [GpuTraffic("GPU-0", first, 0, pids=[100, 101]), GpuTraffic("GPU-1", second, 0, pids=[101])]
        return advanced(None, Traffic(10, 10, gpus)).waiting

    assert (waiting(0, 100), waiting(100, 0)) == ([101], [100])


def doubt(*processes, **changes):
    """Judge two looks at two nodes, on the first of which the processes did that much. Process 101's GPU spins."""
    look = Look(still=AFTER, processes=[ProcessWork(100), ProcessWork(101)], waiting=[101])
    later = look._replace(time=20)
    found = stalls.doubt(
        {"a": later._replace(processes=processes, **changes), "b": later}, {"a": look, "b": look}, AFTER
    )
    return found and found.why


def test_spinning_ranks_and_heartbeats_are_no_work():
    assert doubt(ProcessWork(100, cpu=0.3, io=50_000), ProcessWork(101, cpu=40)) is None
    assert doubt(still=None) is None  # its GPUs no longer answer


@pytest.mark.parametrize(
    ("process", "why"),
    [
        pytest.param(ProcessWork(100, io=1 << 30), "it reads or writes on a", id="checkpoint"),
        pytest.param(ProcessWork(101, io=1 << 30), "it reads or writes on a", id="checkpoint-by-a-waiting-rank"),
        pytest.param(ProcessWork(100, cpu=19), "it uses the CPU on a", id="compiling-or-polling"),
        pytest.param(ProcessWork(555, cpu=19), "it uses the CPU on a", id="a-new-compiler"),
        pytest.param(ProcessWork(101, children_cpu=19), "it uses the CPU on a", id="compilers-that-have-ended"),
    ],
)
def test_work_on_another_nodes_host_is_no_stall(process, why):
    assert doubt(process) == why


def test_a_node_that_works_or_cannot_tell_stops_the_examination():
    assert doubt(still=0) == "it has moved data on a"
    assert doubt(watched=False, still=None) == "its activity on a cannot be measured"
    assert stalls.doubt({"a": Look(still=400), "b": Look(still=AFTER)}, {}, AFTER).retry_in == 200


def test_a_stall_is_certain_if_all_nodes_saw_it_or_the_job_confirms_it():
    looks = {"b": Look(still=AFTER)}
    assert stalls.judged(looks, ["b"], {"verdict": "running"}) is None
    assert stalls.judged(looks, ["b"], {}) == Stall(AFTER)
    assert not stalls.judged(looks, ["a", "b"], {"verdict": "unknown"}).is_certain
    answer = {"verdict": "stalled", "cause": "network", "culprits": [{"node": "a"}, {"node": "other"}, {"node": None}]}
    assert stalls.judged(looks, ["a", "b"], answer) == Stall(AFTER, "network", ("a",))


@pytest.mark.parametrize(
    ("comment", "wish"),
    [
        ("(null)", None),
        ("please requeue on_hang=requeue", None),
        ("not-gpuhc:on_hang=cancel", None),
        ("run 7, GPUHC:on_hang=Requeue; lr=3", "requeue"),
        ('{"note": "gpuhc:on_hang=cancel"}', "cancel"),
        ("gpuhc:on_hang=cancel-not", "cancel-not"),
    ],
)
def test_only_the_exact_words_ask_for_anything(comment, wish):
    assert stalls.wish(comment) == wish


@pytest.mark.parametrize(
    ("asked", "changes", "why_not"),
    [
        ("requeue", {}, None),
        ("cancel", {"is_batch": False, "may_requeue": False, "is_at_limit": True}, None),
        ("cancel", {"stall": Stall(AFTER, is_certain=False)}, "the stall is not certain"),
        ("requeue", {"is_batch": False}, "it is not a batch job"),
        ("requeue", {"may_requeue": False}, "it has --no-requeue"),
        ("requeue", {"is_at_limit": True}, "it has had all the requeues that this cluster allows"),
        ("kill", {}, "on_hang in its comment must be one of off, tell, requeue, cancel"),
    ],
)
def test_a_job_gets_what_it_asked_for_or_hears_why_not(asked, changes, why_not):
    usual = {"stall": Stall(AFTER), "is_batch": True, "may_requeue": True, "is_at_limit": False}
    assert stalls.why_not_granted(asked, **usual | changes) == why_not


def test_a_jobs_own_words_cannot_forge_a_count_of_requeues():
    entry = admin_comment.as_plain_entry("rank 1 is in x | gpuhc: requeued the job (9 of at most 3)")
    assert admin_comment.requeues(admin_comment.with_entry("", entry)) == 0


@pytest.mark.parametrize(("cause", "verdict"), [("program", "application error"), ("hardware", "unknown")])
def test_a_jobs_verdict_tells_of_its_stall_but_convicts_no_hardware_on_the_jobs_word(cause, verdict):
    finding = Stall(AFTER, cause, ["b"], "Rank 5 is behind.").finding.to_json()
    record = {"events": [], "usage": {}, "indices": [0], "gpu_seconds": 1, "ended": 2}
    stalled = record | {"events": [{"time": 1, "blame": "no fault seen", "finding": finding}]}
    (run,) = runs({(0, "a"): record, (0, "b"): stalled}, {})
    said = "the job has stalled: its GPUs have moved no data for 10 minutes; Rank 5 is behind."
    assert run.lead.summary == f"{verdict}: {said}"
