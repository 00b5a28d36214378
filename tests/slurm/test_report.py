import csv
import io
import json
import time

import pytest

from slurm_gpuhealth.store import records
from slurm_gpuhealth.store.archive import open_archive
from tests.helpers import cancel, report, result, start_job, store_of


def test_a_fault_reaches_the_csv_and_the_report_even_when_its_node_gives_no_answer(cluster):
    cluster.configure(healthcheck={"diag_level": 0}, epilog={"diag_level": 0})
    machine, work = cluster["node01"], cluster.dir / "work"
    gpu = machine.hardware.gpus[2]
    job = start_job(cluster, gpus=8)
    machine.log(f"NVRM: Xid (PCI:0000:{gpu.bus:02x}:00): 48, pid=7, name=</script>, An uncorrectable double bit error")
    cluster.health_check("node01")
    cancel(cluster, job)
    # More job records than one answer holds.
    old = [(n, n, "{}") for n in range(records.MAX_ROWS)]
    store_of(cluster).database.do(lambda db: db.executemany("INSERT INTO job_records VALUES (NULL, ?, ?, ?)", old))

    during = report(cluster.gpuhc("report", "--json"))
    assert [(row["node"], row["code"], row["gpu"]) for row in during["open"]] == [("node01", "xid48", 2)]
    assert during["recovery"]["recovered"] == 0 and during["file"] is None
    (found,) = cluster.dir.glob("nodes/*/state/archive.db")
    with open_archive(str(found.parent), pytest.fail) as archive:
        *older, newest = sorted(archive.ledger.job_records_by_job(0, time.time()), key=lambda record: record.ended)
    assert (len(older), newest.job, newest.data["user"]) == (len(old), int(job), "root")

    assert result(cluster) == "resumed"
    rows = list(csv.DictReader(io.StringIO(cluster.gpuhc("history", "node01", "--csv").stdout)))
    fault = next(row for row in rows if row["kind"] == "fault")
    assert [fault[key] for key in ("code", "serial", "jobs", "users")] == ["xid48", gpu.serial, job, "root"]

    cluster.configure(paths={"python": "/nonexistent"})  # srun takes 10 s to give up on a node that is down
    cluster.configure(notify={"webhook": "http://127.0.0.1:9/s3cret"}, otel={"env": ["OTEL_SERVICE_NAME=s3cret"]})
    ran = cluster.gpuhc("report", "--json", "--output", "down.html")
    after, page = report(ran), (work / "down.html").read_text()
    assert ran.returncode == 3 and list(after["errors"]) == ["node01"]
    assert (after["failures"], after["open"], after["recovery"]["recovered"]) == (1, [], 1)
    assert after["gpu_hours"]["failure"] == pytest.approx(8 * after["recovery"]["median_hours"])
    assert after["worst_gpus"][0]["serial"] == gpu.serial and after["temperature"]["worst"]
    assert f"{job} (root)" in page and "name=\\u003c/script>" in page and "s3cret" not in page + json.dumps(after)

    cluster.configure(paths={"slurm_bin": "/nonexistent"})
    ran = cluster.gpuhc("report", "--offline")
    assert ran.returncode == 0 and "1 failure (none still open)" in ran.stdout and (work / "gpuhc-report.html").exists()


def test_a_report_of_all_nodes_leaves_out_those_without_gpus(make_cluster):
    cluster = make_cluster(nodes=1, conf=["NodeName=cpu01 NodeAddr=127.0.0.1 Port=17100 CPUs=8"])
    made = report(cluster.gpuhc("report", "--json"))
    assert (made["accounting"], made["out"]) == (False, [])
    assert (made["nodes"], made["gpus"], made["errors"]) == (1, 8, {})
