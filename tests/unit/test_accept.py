"""An acceptance sheet: how tests are graded, what the page shows, and where it may be written."""

import json

import pytest

from slurm_gpuhealth.config.settings import Suite
from slurm_gpuhealth.errors import UsageError
from slurm_gpuhealth.export import sheet_folder
from slurm_gpuhealth.export.sheet import render
from slurm_gpuhealth.fleet.accept_record import load_tests
from slurm_gpuhealth.model.acceptance import Compared, Entry, Grade, Sheet
from slurm_gpuhealth.model.findings import Finding, Status, unknown
from slurm_gpuhealth.model.gpus import Gpu

SUITE = Suite("delivery", 0, ("probe", "gpu_burn"), ("nvbandwidth",), 60)
RAN = {"installed": True, "skipped": [], "detail": "", "started": 1.0, "ended": 2.0}
MISSING = {**RAN, "installed": False}


def sheet(*tests, **more):
    return Sheet("node01", SUITE._asdict(), "root", 0, 60, tests, **more)


def graded(tests, *findings):
    answer = {"tests": tests, "findings": [finding.to_json() for finding in findings], "under_load": []}
    return {entry.name: str(entry.result) for entry in load_tests(SUITE, answer, ())}


@pytest.mark.parametrize(
    ("grades", "result"),
    [
        ((), "incomplete"),
        (("skipped",), "incomplete"),
        (("passed", "skipped"), "passed"),
        (("passed", "warning"), "warning"),
        (("warning", "not run"), "incomplete"),
        (("passed", "incomplete"), "incomplete"),
        (("failed", "not run"), "failed"),
    ],
)
def test_a_node_passes_only_if_every_test_that_applies_ran(grades, result):
    assert sheet(*(Entry("test", Grade(grade)) for grade in grades)).result == result


def test_a_missing_tool_is_skipped_only_if_the_suite_allows_that():
    grades = graded({"probe": RAN, "gpu_burn": MISSING, "nvbandwidth": MISSING})
    assert [grades[test] for test in ("probe", "gpu_burn", "nvbandwidth")] == ["passed", "not run", "skipped"]


def test_a_test_that_was_cut_short_or_never_started_has_not_passed():
    stopped = unknown("load", "the probe timed out or was stopped")._replace(code="probe")
    xid = Finding("xid", Status.FAILURE, "it fell off the bus", Gpu(3), code="xid79")
    expected = {"probe": "incomplete", "gpu_burn": "not run", "nvbandwidth": "not run", "readings under load": "failed"}
    assert graded({"probe": RAN}, stopped, xid) == expected


def test_each_test_shows_its_own_slow_speed():
    metrics, evidence = ("probe.bf16", "gpu_burn.flops"), "BF16 is slow\ngpu_burn is slow"
    slow = Finding("speed", Status.FAILURE, "BF16 is slow", Gpu(5), code="slow", evidence=evidence, related=metrics)
    answer = {"tests": dict.fromkeys(("probe", "gpu_burn"), RAN), "findings": [slow.to_json()], "under_load": []}
    shown = {entry.name: entry.findings[0].summary for entry in load_tests(SUITE, answer, ()) if entry.findings}
    assert shown == {"probe": "BF16 is slow", "gpu_burn": "gpu_burn is slow"}


def test_a_skipped_part_of_a_test_has_a_line_of_its_own():
    grades = graded({"probe": {**RAN, "skipped": ["FP8 on random data: needs Ada or Hopper or later"]}})
    assert (grades["probe"], grades["probe: FP8 on random data"]) == ("passed", "skipped")


def test_text_stays_text_on_the_page():
    text = "<b>R&D</b>\x1b\ud800"
    finding = Finding("site", Status.FAILURE, text, Gpu(0, serial=text))
    page = render(
        sheet(
            Entry(text, Grade.FAILED, text, [finding]),
            speeds=[Compared(text, text, text, 0, 1.0, None)],
            hardware=text,
            system={"serial": text},
            versions={"driver": text},
            gpus=[{"serial": text, "place": {"chassis": text}}],
        )
    )
    assert "<b>" not in page and "\x1b" not in page and "&lt;b&gt;R&amp;D" in page and page.encode()


def test_sheets_of_other_nodes_share_a_directory_and_none_is_replaced(tmp_path):
    directory = sheet_folder.prepare(f"{tmp_path}/new delivery/", ["node01"])
    sheet_folder.write(directory, sheet(Entry("probe", Grade.PASSED)))
    assert json.loads((tmp_path / "new delivery/node01.json").read_text())["result"] == "passed"
    assert sheet_folder.prepare(directory, ["node02"]) == directory
    with pytest.raises(UsageError, match=r"node01\.html exists"):
        sheet_folder.prepare(directory, ["node02", "node01"])


@pytest.mark.parametrize(
    ("name", "why"), [("file", "Not a directory"), ("missing/sheets", "No such file"), ("link/sheets", "symbolic link")]
)
def test_a_directory_that_cannot_take_the_sheets_is_refused_before_the_tests(tmp_path, name, why):
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to(tmp_path)
    with pytest.raises(UsageError, match=why):
        sheet_folder.prepare(str(tmp_path / name), ["node01"])
