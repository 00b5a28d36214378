"""The report in headless Chromium. It is one test, since each worker of pytest would start a browser of its own."""

import json
import time

import pytest

from benchmarks.report import fill, fill_jobs
from slurm_gpuhealth.export.report import page
from slurm_gpuhealth.export.report.gather import Present, gather
from slurm_gpuhealth.export.report.period import DAY, Period
from slurm_gpuhealth.model.findings import Finding, Status
from slurm_gpuhealth.model.gpus import Gpu
from slurm_gpuhealth.model.incidents import Event, Incident
from slurm_gpuhealth.model.nodes import Job
from slurm_gpuhealth.store.archive import open_archive
from tests.browser import Browser

HOSTILE = "<!--<script></script><img src=x onerror=window.hit=1>\"'&amp;$data"


def hostile_node(archive, now):
    gpu = Gpu(0, "GPU-x", serial=f"serial {HOSTILE}")
    fault = Finding("xid", Status.FAILURE, HOSTILE, gpu, code=HOSTILE, evidence=f"name={HOSTILE}")
    fault = fault._replace(cause=f"block rack7@{now:.0f}", culprit=True)
    event = Event("fault", f"summary {HOSTILE}", fault, now - 60, (Job(7, HOSTILE, ()),))
    tables = {
        "incidents": [("i", None, json.dumps(Incident("i", now - 60, "", faults=(fault,)).to_json()))],
        "speeds": [(now - 60, HOSTILE, json.dumps([[], {HOSTILE: {"node": 1}}]))],
        "days": [],
        "job_records": [],
        "marks": {},
    }
    gpus = [{"gpu": 0, "name": HOSTILE, "serial": gpu.serial, "uuid": gpu.uuid}]
    archive.merge("odd", [{**event.to_json(), "incident": "i"}], gpus, None, tables)
    archive.merge("odd", [{**Event("note", f"root: {HOSTILE}", time=now).to_json(), "incident": None}], gpus, None)
    odd = Present("odd", "failure", "drained", f"reason {HOSTILE}", HOSTILE, [HOSTILE], drained=True, error=HOSTILE)
    return odd._replace(note=HOSTILE)


def panel_of(browser, name):
    browser.until(f"document.querySelector('dialog[open] h2')?.textContent == '{name}'")
    browser.drawn()
    return browser.texts("dialog")[0]


def close_panel(browser):
    browser.click("dialog header button")
    browser.until("!location.hash && !document.querySelector('dialog[open]')")


def search(browser, text):
    browser.click("#search")
    browser.evaluate("document.querySelector('#search').select()")
    browser.call("Input.insertText", text=text)
    return browser.texts("#matches a")


def card(title, within="#sections"):
    return (
        f"[...document.querySelectorAll('{within} .card')].find(e => e.querySelector('h3')?.textContent == '{title}')"
    )


def rows_of(browser, title, within="#sections"):
    rows = f"[...{card(title, within)}.querySelectorAll('tbody tr')]"
    return browser.evaluate(f"{rows}.map(row => [...row.cells].map(cell => cell.textContent))")


def the_figures_and_charts_are_drawn(browser, report):
    assert len(browser.texts("#map a")) == 82
    assert browser.texts("#headline b")[2] == str(report.figures.failures) != "0"
    assert browser.evaluate("[...document.querySelectorAll('.plot')].map(e => !!e.querySelector('svg'))") == [True] * 5
    browser.click("#modes button:nth-child(2)")
    failing = sum(bool(node.figures.failures) for node in report.nodes)
    assert len(browser.texts("#map a:not(.level0, .blank)")) == failing


def a_click_or_a_search_shows_a_timeline(browser, report):
    browser.click("#map a[href='#node=node07']")
    panel_of(browser, "node07")
    recorded = [event["summary"] for event in report.archive.events("node07")]
    assert browser.texts("#timeline li > div") == recorded[::-1] != []
    close_panel(browser)
    assert search(browser, "node33") == ["node33"]
    browser.press("Enter")
    assert "gpu3" in panel_of(browser, "node33")
    close_panel(browser)
    browser.click("#map a[href='#node=new']")
    assert "Nothing is recorded" in panel_of(browser, "new")
    close_panel(browser)


def a_serial_leads_to_that_gpus_failures(browser, report):
    def left(node):
        return report.archive.events(node, kind="swap")[0]["finding"]["serial"]

    def look_up(serial):
        (match,) = search(browser, serial)
        browser.press("Enter")
        panel_of(browser, serial)
        failures = [row[1:] for row in rows_of(browser, "Failures", "dialog")]
        close_panel(browser)
        return match, failures

    match, failures = look_up(left("node02"))
    assert "taken out of node02" in match and failures == [["node02", "xid79 fell off the bus"]]
    match, failures = look_up(left("node04"))
    assert "now in node05" in match and failures[-1] == ["node04", "xid79 fell off the bus"]
    match, failures = look_up(report.archive.gpus("node02")[3]["serial"])
    assert "now in node02" in match and failures == []
    assert {"node02", "node04"} <= set(search(browser, "XID79")) == set(search(browser, "Xid 79"))
    assert search(browser, rows_of(browser, "Common causes")[0][0]) == ["odd"]

    browser.click("#map a[href='#node=node02']")
    panel_of(browser, "node02")
    assert rows_of(browser, "Earlier GPUs", "dialog") == [[left("node02"), "taken out of node02", "1"]]
    assert "request" in browser.texts("#timeline li > span")
    browser.click("#faults-only")
    assert set(browser.texts("#timeline li > span")) == {"fault"}
    assert f"GPU {left('node02')}, taken out of node02" in browser.texts("#timeline li")[-1]
    close_panel(browser)


def every_node_that_is_out_is_listed(browser, report):
    out = {node.present.name for node in report.nodes if node.present.is_out}
    assert {"node08", "node12", "odd"} <= out and len(rows_of(browser, "Out now")) == len(out) > 10
    listed = {row[0]: row[1:3] for row in rows_of(browser, "Out now")}
    assert listed["node08"] == ["held", "gpuhc: held: replacing a fan"]
    assert listed["node12"] == ["down", "Not responding"]
    assert ["node16", "paused, so nothing is checked"] in rows_of(browser, "Not protected")
    assert ["node12", "slurm", "Not responding"] in [[row[0], *row[3:]] for row in rows_of(browser, "Outages")]
    more = f"{card('Hottest GPUs')}.querySelector('button')"
    assert browser.evaluate(f"{more}.textContent") == "10 of 70 shown. Show all"
    browser.evaluate(f"{more}.click()")
    assert len(rows_of(browser, "Hottest GPUs")) == 70


def closing_a_panel_takes_back_its_steps(browser):
    def step():
        return browser.call("Page.getNavigationHistory")["currentIndex"]

    first = step()
    browser.click("#map a[href='#node=node04']")
    panel_of(browser, "node04")
    for go_back in (True, False):
        browser.click("dialog td.gpu a")
        browser.until("location.hash.startsWith('#gpu=')")
        if go_back:
            browser.evaluate("history.back()")
            panel_of(browser, "node04")
    close_panel(browser)
    assert step() == first
    browser.evaluate("location.hash = 'node=nowhere'")
    assert "This report has no node of that name" in panel_of(browser, "nowhere")
    close_panel(browser)
    assert step() == first


def a_chart_is_read_by_keyboard_and_marks_a_part_week(browser, report):
    browser.evaluate("document.querySelector('.plot').focus()")
    browser.press("Home")
    assert "(only 2 days of 7 days). Failures: 0" in browser.texts(".readout")[0]
    browser.press("End")
    browser.press("ArrowLeft")
    failures = report.figures.incidents["failure"].get(max(report.period.steps.values()) - 1, 0)
    assert f"Failures: {failures}," in browser.texts(".readout")[0] and "only" not in browser.texts(".readout")[0]
    assert browser.texts("svg .part.none") and "only a part of a week" in browser.texts("#sections")[0]


def nothing_runs_off_a_phone(browser):
    too_wide = (
        "[...document.querySelectorAll('html, dialog, .scroll')].filter(e => e.scrollWidth > e.clientWidth).length"
    )
    browser.resize(360)
    assert browser.evaluate(too_wide) == 0
    close_panel(browser)
    for width in (320, 610, 850):
        browser.resize(width)
        assert browser.evaluate(too_wide) == 0, width


def hostile_text_stays_text(browser):
    browser.click("#map a[href='#node=odd']")
    shown = panel_of(browser, "odd")
    for before in ("reason ", "summary ", "name=", "Jobs: 7 (", "serial ", "No answer: ", "Note: ", "root: "):
        assert before + HOSTILE in shown
    assert f"{HOSTILE}. Note: {HOSTILE}" in browser.texts("#sections")[0]
    assert browser.evaluate("[document.images.length, document.scripts.length, 'hit' in window]") == [0, 2, False]


def test_the_report_works_in_a_browser_and_asks_for_nothing(sandbox, tmp_path):
    browser, now = Browser(sandbox), time.time()
    full, empty = tmp_path / "full.html", tmp_path / "empty.html"
    with open_archive(str(tmp_path), pytest.fail) as archive:
        fleet = fill(archive, 70, 30, now)
        fill_jobs(archive, [node.name for node in fleet.present], 500, 30, now)
        present = [*fleet.present, hostile_node(archive, now), Present("new", "ok", "idle")]
        present += [Present(f"down{n}", "other", "down") for n in range(10)]
        report = gather(archive, present, Period.last(106 * DAY, now), HOSTILE, accounting=fleet.accounting)
        full.write_text(page.render(report))
        empty.write_text(page.render(gather(archive, [], report.period, "")))
        browser.resize(1280)
        browser.open(full)
        the_figures_and_charts_are_drawn(browser, report)
        a_click_or_a_search_shows_a_timeline(browser, report)
        a_serial_leads_to_that_gpus_failures(browser, report)
    every_node_that_is_out_is_listed(browser, report)
    closing_a_panel_takes_back_its_steps(browser)
    a_chart_is_read_by_keyboard_and_marks_a_part_week(browser, report)
    hostile_text_stays_text(browser)
    nothing_runs_off_a_phone(browser)
    assert (browser.errors, browser.requests) == ([], [full.as_uri()])

    browser.call("Page.navigate", url=f"{empty.as_uri()}#gpu=123")
    assert "This report has no GPU of that name" in panel_of(browser, "123")
    close_panel(browser)
    assert browser.texts("#headline b") == ["\N{EN DASH}", "\N{EN DASH}", "0", "\N{EN DASH}", "\N{EN DASH}", "0"]
    assert "There are no nodes" in browser.texts("#map")[0] and browser.errors == []
    refusal = "addEventListener('securitypolicyviolation', e => done(e.effectiveDirective)); new Image().src = 'x.png'"
    assert browser.evaluate(f"new Promise(done => {{ {refusal} }})") == "img-src"
