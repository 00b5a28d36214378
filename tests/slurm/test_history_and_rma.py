import gzip
import shutil

from tests.helpers import break_node, report, result, write_script


def history(cluster, *args):
    return report(cluster.gpuhc("history", "--json", *args))


def test_the_archive_covers_a_lost_store_a_moved_gpu_and_a_node_that_is_down(make_cluster):
    cluster = make_cluster(nodes=2)
    cluster.configure(recovery={"auto": False})
    cluster.configure(healthcheck={"diag_level": 0})
    moved = cluster["node01"].hardware.gpus[2]
    break_node(cluster, gpu=2)
    before = history(cluster, "node01")["events"]
    assert before and history(cluster, "node01")["events"] == before
    assert [path.stat().st_mode & 0o777 for path in cluster.dir.glob("nodes/*/state/archive.db")] == [0o600]
    shutil.rmtree(cluster["node01"].dir / "state")
    assert history(cluster, "node01")["events"] == before

    with cluster["node02"].changing() as hardware:
        hardware.gpus[5].uuid, hardware.gpus[5].serial = moved.uuid, moved.serial
    break_node(cluster, gpu=5, node="node02")
    cluster.stop_daemon("node01")
    found = history(cluster, "--serial", moved.serial)
    blamed = {(event["node"], event["finding"]["gpu"]) for event in found["events"] if event["finding"]}
    assert blamed == {("node01", 2), ("node02", 5)}
    assert [gpu["node"] for gpu in found["gpus"]] == ["node01", "node02"]
    assert list(found["errors"]) == list(found["archived"]) == ["node01"]

    ran = cluster.gpuhc("rma", "node01", "--output", "down")
    assert ran.returncode == 3 and "from the archive, as of 2" in ran.stderr
    assert moved.serial in (cluster.dir / "work/down/summary.txt").read_text()
    assert "node02 NVRM: Xid" in (cluster.dir / "work/down/xid.txt").read_text()


def test_rma_writes_what_a_vendor_asks_for_and_only_to_a_new_directory(cluster):
    cluster.configure(recovery={"auto": False})
    script = write_script(cluster.dir / "bug-report", 'seq 200000 | gzip >"$2.gz"')
    cluster.configure(paths={"bug_report": script}, healthcheck={"diag_level": 0})
    machine, work = cluster["node01"], cluster.dir / "work"
    gpu = machine.hardware.gpus[2]
    machine.log(f"NVRM: Xid (PCI:0000:{gpu.bus:02x}:00): 48, pid=7, name=\x1b[2J, An uncorrectable double bit error")
    cluster.health_check("node01")
    machine.inject("bad-memory", 2)
    assert result(cluster) in ("failed", "held")

    written = report(cluster.gpuhc("rma", "node01", "--gpu", "2", "--output", "case", "--json"))
    assert written["error"] is None and written["files"] == sorted(path.name for path in (work / "case").iterdir())
    (listed,) = written["gpus"]
    assert (listed["serial"], listed["uuid"]) == (gpu.serial, gpu.uuid)
    xids = (work / "case/xid.txt").read_text()
    assert "): 48, pid=7" in xids and "\x1b" not in xids
    assert "dcgmi diag -r 3" in max(work.glob("case/diag-*-failure.txt")).read_text()
    assert gzip.decompress((work / "case/nvidia-bug-report.log.gz").read_bytes()).endswith(b"\n200000\n")

    (work / "link").symlink_to(work / "case")
    for output, why in (("case", "it exists"), ("link/new", "is a link")):
        ran = cluster.gpuhc("rma", "node01", "--output", output)
        assert ran.returncode == 3 and why in ran.stderr
    assert "has no GPU 9" in cluster.gpuhc("rma", "node01", "--gpu", "9").stderr
    assert written["files"] == sorted(path.name for path in (work / "case").iterdir())


def test_an_rma_from_the_fault_to_the_case_for_a_card_that_has_gone(cluster):
    """The head node fetches nothing until the card has been replaced."""
    cluster.configure(recovery={"auto": False}, healthcheck={"diag_level": 0}, dcgm={"health": False})
    machine, work = cluster["node01"], cluster.dir / "work"
    cluster.health_check("node01")
    old = machine.hardware.gpus[2]
    break_node(cluster, "remap-failed")
    assert cluster.gpuhc("note", "node01", "case 4711").returncode == 0
    with machine.changing() as hardware:
        hardware.gpus[2].uuid, hardware.gpus[2].serial = old.uuid[:-4] + "beef", "1659999999999"
        hardware.gpus[2].remap_failed = False
    machine.boot()
    cluster.health_check("node01")
    assert result(cluster) == "resumed"

    ran = cluster.gpuhc("rma", "--serial", old.serial, "--output", "case")
    assert ran.returncode == 0 and "no longer in node01" in ran.stderr
    summary, timeline = ((work / "case" / name).read_text() for name in ("summary.txt", "timeline.txt"))
    for line in (f"Serial: {old.serial}", f"VBIOS: {old.vbios}", "Replaced with: 1659999999999", "note: case 4711"):
        assert line in summary
    assert (
        "node01 remap row remapping failed" in summary
        and "remap_failed: 1" in summary.partition("at its last fault")[2]
    )
    swap = f"gpu2 serial {old.serial} was replaced by serial 1659999999999"
    assert "note: root: case 4711" in timeline and timeline.endswith(f"swap: {swap}\n")

    gone, new = (history(cluster, "--serial", serial)["events"] for serial in (old.serial, "1659999999999"))
    assert (gone[0]["kind"], gone[-1]["summary"], new[0]["summary"]) == ("fault", swap, swap)
    assert "it passed" in cluster.gpuhc("history", "node01").stdout
    assert "is on record" in cluster.gpuhc("rma", "--serial", "123").stderr
