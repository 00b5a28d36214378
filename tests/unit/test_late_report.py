"""How long a node that has refused a job stays drained. tests/slurm has slurmd's real reports."""

from types import SimpleNamespace

import pytest

from slurm_gpuhealth.errors import SlurmError
from slurm_gpuhealth.node.incident import late_report
from slurm_gpuhealth.node.runtime.marks import Marks
from slurm_gpuhealth.slurm.jobs import JobState


class Site:
    """A node, its clock and its controller."""

    def __init__(self, folder):
        self.node = SimpleNamespace(name="node01", marks=Marks(str(folder), "b" * 36, usable=True, read_only=False))
        self.now, self.started, self.jobs, self.is_up = 1_800_000_000, 1_700_000_000, {}, True
        self.drained, self.on_node, self.ended = {"node01", "node03"}, [], None

    def end_time(self, job_id):
        return self.ended

    def nodes(self, with_gpus):
        return {name: SimpleNamespace(drained=name in self.drained) for name in ("node01", "node02", "node03")}

    def jobs_on(self, name):
        return self.on_node

    def settings(self):
        self.find("")
        return {"boot_time": str(self.started)}

    def find(self, name):
        if not self.is_up:
            raise SlurmError("Unable to contact slurm controller")
        return self.jobs.get(name)

    def refuse(self, job=7, state="RUNNING", is_batch=True, nodes="node01"):
        self.jobs[str(job)] = JobState(job, str(job), state, is_batch, True, 0, nodes, "")
        late_report.expect(self.node, job, None)

    def epilog(self, job=7):
        late_report.job_ends(self.node, job, None)

    def wait(self, most=3600):
        """Ask each second, and return after how many the node may be resumed."""
        for seconds in range(most):
            if not late_report.may_come(self.node, self, [7, 8]):
                return seconds
            self.now += 1
        return None


@pytest.fixture
def site(tmp_path, monkeypatch):
    site = Site(tmp_path)
    monkeypatch.setattr(late_report, "Slurm", SimpleNamespace(for_node=lambda *_: site))
    monkeypatch.setattr(late_report, "Jobs", lambda slurm: slurm)
    monkeypatch.setattr(late_report, "time", SimpleNamespace(time=lambda: site.now))
    monkeypatch.setattr(late_report, "host", SimpleNamespace(uptime=lambda: site.now - 1_790_000_000))
    return site


@pytest.mark.parametrize(("state", "is_batch"), [("RUNNING", True), ("RUNNING", False), ("COMPLETING", True)])
def test_a_refusal_whose_epilog_follows_at_once_delays_nothing(site, state, is_batch):
    site.refuse(state=state, is_batch=is_batch)
    site.epilog()
    assert site.wait() == 0


@pytest.mark.parametrize("change", [{"is_up": False}, {"started": 1_800_000_002}, {"now": 1_800_000_030}])
def test_an_epilog_settles_nothing_if_the_controller_is_away_or_has_restarted_or_if_it_is_late(site, change):
    site.refuse()
    site.ended = site.now
    vars(site).update(change)
    site.epilog()
    site.is_up = True
    assert site.wait() == 20


@pytest.mark.parametrize(
    ("ended", "started", "nodes", "seconds"),
    [(1, -9, "node01", 0), (30, -9, "node01", 620), (5, 2, "node01", 620), (1, -9, "node[01-02]", 620)],
)
def test_where_no_epilog_of_ours_runs_the_jobs_end_time_settles_the_refusal(site, ended, started, nodes, seconds):
    site.refuse(is_batch=False, nodes=nodes)
    site.ended, site.started, site.now = site.now + ended, site.now + started, site.now + 60
    assert site.wait() == seconds


def test_a_prolog_that_someone_runs_by_hand_leaves_an_earlier_refusal_as_it_was(site):
    site.refuse(is_batch=False)
    late_report.expect(site.node, 900, None)
    site.epilog()
    assert site.wait() == 0


def test_of_two_refusals_the_second_epilog_settles_both_unless_the_first_is_in_doubt(site):
    site.refuse(7)
    site.refuse(8)
    site.epilog(8)
    assert site.wait() == 0
    site.is_up = False
    site.refuse(7)
    site.is_up = True
    site.refuse(8)
    site.epilog(8)
    assert site.wait() == 20


def test_a_restart_of_the_controller_begins_the_wait_again(site):
    site.refuse()
    assert site.wait(most=10) is None
    site.now += 100
    site.started = site.now
    assert site.wait() == 20


@pytest.mark.parametrize(("is_forgotten", "seconds"), [(True, 20), (False, 320)])
def test_an_srun_job_that_had_ended_keeps_the_node_until_slurm_forgets_it_or_for_10_minutes(
    site, is_forgotten, seconds
):
    site.refuse(state="COMPLETING", is_batch=False)
    site.epilog()
    assert site.wait(most=300) is None
    if is_forgotten:
        site.jobs.clear()
    assert site.wait() == seconds


@pytest.mark.parametrize(
    ("nodes", "is_batch", "seconds"), [("node[01-02]", False, 0), ("node[01-03]", True, 0), ("node[01-03]", False, 620)]
)
def test_an_srun_job_that_another_node_may_have_refused_first_is_waited_for(site, nodes, is_batch, seconds):
    site.refuse(is_batch=is_batch, nodes=nodes)
    site.epilog()
    assert site.wait() == seconds


@pytest.mark.parametrize(("is_batch", "on_node", "seconds"), [(True, [], 0), (True, [7], 20), (False, [], 620)])
def test_health_checks_end_the_wait_once_slurmd_has_nothing_to_report(site, is_batch, on_node, seconds):
    site.refuse(is_batch=is_batch)
    site.on_node = on_node
    for _ in range(5):
        late_report.expire(site.node, site, [7])
        site.now += 300
    assert (site.node.marks.get("unreported") is None) == (seconds == 0)
    assert site.wait() == seconds
