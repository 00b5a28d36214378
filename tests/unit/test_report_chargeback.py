import csv
import io
import json
import time

import pytest

from slurm_gpuhealth.export.report import chargeback, chargeback_csv, chargeback_sections, period
from slurm_gpuhealth.export.report.gather import GONE, Present, gaps_of, gather, jobs_of
from slurm_gpuhealth.export.report.period import DAY, Period
from slurm_gpuhealth.store import ledger
from slurm_gpuhealth.store.archive import open_archive

PERIOD = Period(100, 110 * DAY)
NODES = [Present("n1"), Present("n2")]


@pytest.fixture
def archive(tmp_path):
    with open_archive(str(tmp_path), pytest.fail) as opened:
        yield opened


def store(archive, node, job, ended, data):
    tables = {"incidents": [], "days": [], "speeds": [], "marks": {}, "job_records": [(ended, job, json.dumps(data))]}
    archive.merge(node, [], [], None, tables)


def ran(archive, job, node="n1", day=105, seconds=1000, gpus=1, busy=None, **fields):
    usage = {} if busy is None else {"utilisation": {"mean": busy, "peak": 100}}
    data = {"user": "ann", "account": "lab", "started": day * DAY - seconds, "gpu_seconds": gpus * seconds}
    store(archive, node, job, day * DAY, {**data, "usage": usage, **fields})


def report(archive):
    return gather(archive, NODES, PERIOD, "")


def totals(rows, key):
    return [(row[key], row["jobs"], row["gpu_seconds"]) for row in rows]


def table(archive, name):
    file = io.StringIO(newline="")
    chargeback_csv.write(file, name, jobs_of(archive, NODES, PERIOD.start, PERIOD.end))
    return list(csv.DictReader(io.StringIO(file.getvalue(), newline="")))


def test_a_job_counts_once_over_its_nodes_and_runs_and_only_inside_the_report(archive):
    ran(archive, 1, "n1", 101, gpus=8)
    ran(archive, 1, "n2", 101, gpus=8, account=None, cut_off=True)
    ran(archive, 2, day=102, user="bob", account=None)
    ran(archive, 1, "n2", 103, gpus=4, restart=1, account="other")
    ran(archive, 1, "elsewhere"), ran(archive, 3, day=99.9), ran(archive, 4, day=110)
    used = report(archive).chargeback
    assert (used.total["jobs"], used.total["gpu_seconds"]) == (2, 21_000)
    assert totals(used.users, "user") == [("ann", 1, 20_000), ("bob", 1, 1000)]
    assert totals(used.accounts, "account") == [("lab", 1, 16_000), ("other", 1, 4000), (None, 1, 1000)]


def test_an_id_that_comes_again_is_another_job_and_a_run_that_comes_again_is_not(archive):
    ran(archive, 1, day=101), ran(archive, 1, day=103, user="bob", seconds=5)
    ran(archive, 1, day=102, seconds=DAY + 1000, cut_off=True)
    assert totals(report(archive).chargeback.users, "user") == [("ann", 1, 1000), ("bob", 1, 5)]


def test_an_older_record_counts_with_what_it_has(archive):
    store(archive, "n1", 1, 105 * DAY, {"user": "ann", "gpus": ["a", "b"], "started": 105 * DAY - 50})
    store(archive, "n1", 2, 105 * DAY, {"user": "ann", "gpus": ["a"], "started": 0})
    store(archive, "n1", 3, 105 * DAY, {})
    used = report(archive).chargeback
    assert totals(used.users, "user") == [("ann", 2, 100), (None, 1, 0)] and used.unmeasured_records == 2


def test_only_a_sampled_job_that_was_long_enough_and_idle_as_a_whole_is_idle(archive):
    ran(archive, 1, busy=0, seconds=600)
    ran(archive, 2, busy=0, gpus=8), ran(archive, 2, "n2", busy=36)  # 4% on average
    ran(archive, 3), ran(archive, 4, busy=5), ran(archive, 5, busy=0, seconds=599)
    ran(archive, 6, busy=0), ran(archive, 6, "n2", busy=90)
    ran(archive, 7, busy=0), ran(archive, 7, "n2")
    ran(archive, 8, busy=0, seconds=400), ran(archive, 8, "n2", busy=0, seconds=400)
    ran(archive, 9, usage={"memory": {"mean": 0, "peak": 0}})
    used = report(archive).chargeback
    assert [(job["id"], job["nodes"], job["utilisation"]) for job in used.idle_jobs] == [(2, 2, 4), (1, 1, 0)]
    assert (used.total["idle_gpu_seconds"], used.total["gpu_seconds"] - used.total["sampled_gpu_seconds"]) == (
        9600,
        4000,
    )


def test_the_page_does_not_call_an_unsampled_fleet_busy(archive):
    ran(archive, 1, seconds=3600, account=None)
    assert "No job's GPU utilisation was sampled" in chargeback_sections.idle_gpus(report(archive)).blocks[0]["empty"]
    assert chargeback_sections.gpu_use(report(archive)).blocks[1]["rows"] == [("(not recorded)", 1, 1, None)]


def test_the_idle_list_keeps_the_largest_and_the_totals_and_the_csv_have_all(archive, monkeypatch):
    monkeypatch.setattr(chargeback, "MAX_IDLE_JOBS", 2)
    for job, gpus in enumerate((2, 8, 1, 4), 1):
        ran(archive, job, gpus=gpus, busy=1, user="=cmd|x", account="-1")
    made = report(archive)
    assert [job["id"] for job in made.chargeback.idle_jobs] == [2, 4] and made.chargeback.total["idle_jobs"] == 4
    assert "largest 2 of 4" in chargeback_sections.idle_gpus(made).blocks[0]["note"]
    assert [(row["id"], row["ended"]) for row in table(archive, "idle")] == [(n, "1970-04-16 00:00:00") for n in "1234"]
    (row,) = table(archive, "account-users")
    assert (row["account"], row["user"], float(row["idle_gpu_seconds"])) == ("'-1", "'=cmd|x", 15_000)


def test_nodes_whose_records_are_incomplete_are_named(archive, monkeypatch):
    monkeypatch.setitem(ledger.KEPT, "job_records", ("ended", 2))
    for job, node, day in ((1, "full", 101), (2, "full", 102), (3, "full", 103), (4, "old", 90), (5, "old", 104)):
        ran(archive, job, node, day)
    ran(archive, 6, "down"), ran(archive, 7, "left")
    nodes = [Present("full"), Present("old"), Present("down", error="no answer"), Present("new")]
    now = time.time() + 1
    found = gaps_of(archive, nodes, PERIOD.start, now, now)
    assert [gap[:2] for gap in found] == [
        ("full", "dropped before"),
        ("down", "not fetched since"),
        ("new", "never fetched"),
    ]
    assert found[0].time == 102 * DAY
    later = gaps_of(archive, [Present("old"), Present("left", GONE)], now, now + 2 * DAY, now + 2 * DAY)
    assert [gap[:2] for gap in later] == [("old", "not fetched since")]


def test_records_come_by_job_without_a_sort(archive):
    queries = []
    archive._db.set_trace_callback(queries.append)
    assert list(archive.ledger.job_records_by_job(0, 1)) == []
    plan = str(archive._db.execute(f"EXPLAIN QUERY PLAN {queries[0]}").fetchall())
    assert "job_records_by_job" in plan and "TEMP" not in plan


def test_months_follow_one_another():
    assert period.month("2027-12")[1] == period.month("2028-01")[0] == 1830297600
    assert period.month("2028-02")[1] == period.month("2028-03")[0]
