"""The states of a gap test under any order of events, the choice of its test, and what doctor asks of the site."""

import os
from types import SimpleNamespace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from slurm_gpuhealth.config.load import ConfigFile
from slurm_gpuhealth.config.settings import Load, Recovery, Sweep
from slurm_gpuhealth.model.findings import Basis, Finding, Remedy, Status, unknown
from slurm_gpuhealth.model.nodes import NodeState
from slurm_gpuhealth.node.gaps import doctor, own_job
from slurm_gpuhealth.node.jobs.environment import HookJob
from slurm_gpuhealth.policy import gaps
from slurm_gpuhealth.policy.gaps import Act, GapJob, Seen, Stage, Verdict
from slurm_gpuhealth.slurm.gap_jobs import GapJobs

WEEK = 7 * 86400
CONFIG = ConfigFile(None).for_node("n")._replace(sweep=Sweep(mode="job"))


class GapTests(RuleBasedStateMachine):
    """The machine plays Slurm, the health check and the job. A health check yields wherever it can be killed."""

    def __init__(self):
        super().__init__()
        self.job, self.now, self.wanted = GapJob(), 1e9, True
        self.in_slurm, self.last_id = {}, 0
        self.testing, self.cancelled = set(), set()

    def store(self, job):
        self.job = GapJob.from_json(job.to_json())

    def cancel_all(self):
        self.in_slurm = {n: Seen.COMPLETING for n, seen in self.in_slurm.items() if seen not in self.UNSTARTED}

    UNSTARTED = (Seen.HELD, Seen.PENDING)

    def health_check(self):
        if not gaps.asks_slurm(self.job, self.now, WEEK, wanted=self.wanted):
            return
        if self.job.stage is not Stage.NONE:
            act = gaps.next_act(self.job, self.in_slurm.get(self.job.id, Seen.GONE), wanted=self.wanted)
            if act is Act.CANCEL:
                self.cancelled |= set(self.in_slurm)
                yield self.store(gaps.cancelling(self.job))
                yield self.cancel_all()
            if act is Act.FORGET or self.job.stage is Stage.SUBMITTING:
                yield self.store(gaps.gone(self.job, "n", self.now, WEEK))
        submits = self.job.stage is Stage.NONE and gaps.asks_slurm(self.job, self.now, WEEK, wanted=self.wanted)
        yield self.store(gaps.put_off(self.job, self.now, WEEK))
        if submits:
            yield self.store(gaps.submitting(self.job))
            yield self.cancel_all()
            self.last_id += 1
            yield self.in_slurm.update({self.last_id: Seen.HELD})
            yield self.store(gaps.queued(self.job, self.last_id))
            yield self.in_slurm.update({self.last_id: Seen.PENDING})

    @rule(killed_after=st.integers(1, 8))
    def a_health_check_is_killed(self, killed_after):
        list(zip(range(killed_after), self.health_check(), strict=False))

    @rule()
    def a_health_check_runs(self):
        is_known = self.job.stage is not Stage.NONE
        list(self.health_check())
        if is_known and not self.wanted:
            assert set(self.in_slurm.values()) <= {Seen.COMPLETING}, "a job outlived its cause"

    @rule()
    def a_fault_or_a_pause_comes_or_goes(self):
        self.wanted = not self.wanted

    @rule(seconds=st.sampled_from([-1e7, 600, 600, WEEK]))
    def time_passes(self, seconds):
        self.now += seconds

    @rule()
    def the_store_is_lost(self):
        self.job = GapJob()

    @precondition(lambda self: Seen.PENDING in self.in_slurm.values())
    @rule()
    def slurm_starts_the_job(self):
        (job_id,) = (n for n, seen in self.in_slurm.items() if seen is Seen.PENDING)
        self.in_slurm[job_id] = Seen.RUNNING
        if begun := gaps.begun(self.job, job_id):
            assert job_id not in self.cancelled
            self.store(begun)
            self.testing.add(job_id)

    @precondition(lambda self: self.in_slurm)
    @rule()
    def the_jobs_end_or_are_preempted(self):
        self.in_slurm, self.testing = {}, set()

    @precondition(lambda self: self.in_slurm)
    @rule(verdict=st.sampled_from(Verdict))
    def a_job_claims_a_result(self, verdict):
        for job_id in self.in_slurm:
            if judged := gaps.judged(self.job, job_id, verdict, self.now, WEEK):
                assert job_id in self.testing - self.cancelled, "a result of a test that did not run to its end"
                self.testing.remove(job_id)
                self.store(judged)

    @invariant()
    def jobs_do_not_pile_up(self):
        assert sum(seen is not Seen.COMPLETING for seen in self.in_slurm.values()) <= 1

    def teardown(self):
        """Whatever has happened, a node that wants a test gets a job that may run one."""
        self.wanted = True
        for _ in range(3):
            self.in_slurm = {n: seen for n, seen in self.in_slurm.items() if seen in self.UNSTARTED}
            self.now += WEEK
            list(self.health_check())
        assert self.in_slurm == {self.job.id: Seen.PENDING} and gaps.begun(self.job, self.job.id)


TestGapTests = GapTests.TestCase
TestGapTests.settings = settings(max_examples=150, stateful_step_count=30)


def test_each_interruption_puts_the_next_job_off_longer_and_a_result_ends_that():
    pauses = [gaps.gone(GapJob(Stage.RUNNING, 1, 0, n), "n", 0, WEEK).not_before for n in (1, 3, 20)]
    assert 0 < pauses[0] < pauses[1] < pauses[2] <= WEEK / 28
    assert gaps.judged(GapJob(Stage.RUNNING, 1, 0, 3), 1, Verdict.UNPROVEN, 0, WEEK) == GapJob(Stage.ENDING, 1, 86400)


@pytest.mark.parametrize(
    ("minutes", "interruptions", "level"), [(16, 0, None), (17, 0, 2), (46, 0, 2), (47, 0, 3), (600, 1, 2)]
)
def test_the_deepest_test_that_fits_is_chosen(minutes, interruptions, level):
    choice = gaps.that_fits(gaps.choices(CONFIG, interruptions), 60 * minutes)
    assert (choice and choice.level) == level


def test_load_tests_need_time_too_and_a_site_without_dcgm_runs_the_probe():
    assert gaps.choices(CONFIG._replace(load=Load(("gpu_burn",), 300)), 0)[0].minutes == 23
    assert gaps.choices(CONFIG._replace(recovery=Recovery(diag_level=0)), 0) == [(0, ("probe",), 240)]


@pytest.mark.parametrize(
    ("flags", "minutes"),
    [
        ("IDLE", ((17, 47, None), (17, 17, 19))),
        ("IDLE PLANNED", ((17, 47, None), (17, 17, 19))),
        ("ALLOCATED", ((17, 47, None), None)),
        *((f"IDLE {flag}", (None, None)) for flag in ("DRAIN", "POWER_DOWN", "POWERED_DOWN", "RESERVED", "MAINT")),
    ],
)
def test_no_job_waits_for_a_node_that_may_be_powered_down_or_is_spoken_for(flags, minutes):
    state = NodeState("n", frozenset(flags.split()), gpus=8)
    assert (
        tuple(gaps.time_to_ask(gaps.choices(CONFIG, 0), state, saves_power=saves) for saves in (False, True)) == minutes
    )


def test_only_a_complete_test_passes_and_a_threshold_drains_only_within_the_fleet_limit():
    hot = Finding("diag", Status.WARNING, "hot", remedy=Remedy.RETEST)
    assert gaps.verdict([unknown("diag", "was stopped")]) is Verdict.UNPROVEN
    assert gaps.verdict([unknown("diag", "was stopped"), gaps.as_in_a_sweep(hot)]) is Verdict.FAILED
    assert gaps.as_in_a_sweep(hot).basis is Basis.CIRCUMSTANTIAL


@pytest.mark.parametrize(("job_id", "other_user", "is_ours"), [(7, 0, True), (7, 1, False), (8, 0, False)])
def test_a_user_cannot_pass_a_job_off_as_a_gap_test(job_id, other_user, is_ours):
    uid, node = os.geteuid() + other_user, SimpleNamespace(recall=lambda _: GapJob(Stage.QUEUED, 7).to_json())
    env = {"SLURM_JOB_ID": str(job_id), "SLURM_JOB_UID": str(uid), "SLURM_JOB_NAME": "gpuhc-test-n"}
    assert own_job.is_gap_test(node, HookJob.from_environment(env | {"SLURM_JOB_PARTITION": "gpuhc"})) == is_ours
    slurm = SimpleNamespace(call=lambda *_: f"{uid} RUNNING 1 100 700 gpuhc-test-n\n")
    assert GapJobs(slurm, "n").show(job_id) == ((Seen.GONE, 0) if other_user else (Seen.RUNNING, 600))


SITE = {"preempttype": "preempt/partition_prio", "preemptexempttime": "00:00:00", "schedulertype": "sched/backfill"}
OURS = {"State": "UP", "DisableRootJobs": "NO", "MaxTime": "1-00:00:00", "RootOnly": "YES", "GraceTime": "0"}
OURS |= {"PreemptMode": "CANCEL", "PriorityTier": "0"}


def advice(site=None, ours=None, of_the_node=("gpu", "gpuhc"), config=CONFIG):
    partitions = {"gpu": {"PriorityTier": "1"}, "gpuhc": OURS | (ours or {})}
    return [finding.summary for finding in doctor.judge(config, SITE | (site or {}), partitions, of_the_node)]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"of_the_node": ["gpu"]}, "not in partition gpuhc"),
        ({"site": {"preempttype": ""}}, "preempts no job"),
        ({"site": {"preempttype": "preempt/qos"}}, "no QOS"),
        ({"site": {"preemptexempttime": "00:10:00"}}, "PreemptExemptTime"),
        ({"site": {"schedulertype": "sched/builtin"}}, "backfill"),
        ({"ours": {"PreemptMode": "GANG,SUSPEND"}}, "PreemptMode=GANG,SUSPEND"),
        ({"ours": {"PriorityTier": "1"}}, "PriorityTier of gpu"),
        ({"ours": {"GraceTime": "60"}}, "GraceTime=60"),
        ({"ours": {"MaxTime": "00:30:00"}}, "MaxTime"),
        ({"ours": {"State": "DOWN"}}, "State=DOWN"),
        ({"ours": {"DisableRootJobs": "YES"}}, "DisableRootJobs"),
        ({"ours": {"RootOnly": "NO"}}, "users can submit"),
        ({"config": CONFIG._replace(recovery=Recovery(auto=False))}, "recovery.auto"),
    ],
)
def test_doctor_names_what_the_site_lacks(change, words):
    assert not advice()
    (summary,) = advice(**change)
    assert words in summary
