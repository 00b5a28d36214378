"""The textfile, through Debian's node_exporter and Prometheus, to the alert rules and the dashboard."""

import json
import re
import sys
from pathlib import Path

from tests import helpers

ROOT = Path(__file__).parents[2]
RULES = ROOT / "etc/prometheus/alerts.yml"
HOSTILE = 'x"} 1\ngpuhc_forged{a="\\'
ASK = """
import json, sys, urllib.parse, urllib.request
url = "http://127.0.0.1:9090/api/v1/query?query="
answers = [json.load(urllib.request.urlopen(url + urllib.parse.quote(query))) for query in sys.argv[1:]]
print(json.dumps([answer["data"]["result"] for answer in answers]))
"""


def start_prometheus(cluster, textfiles):
    """Inside the simulator, whose loopback is its own, and whose end is theirs."""
    scrape = {"job_name": "node", "static_configs": [{"targets": ["127.0.0.1:9100"]}]}
    often = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    config = cluster.dir / "prometheus.yml"
    config.write_text(json.dumps({"global": often, "rule_files": [str(RULES)], "scrape_configs": [scrape]}))
    collector = ("--collector.disable-defaults", "--collector.textfile", f"--collector.textfile.directory={textfiles}")
    # As a user with no right to read more than others can.
    nobody = ("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups")
    storage = f"--storage.tsdb.path={cluster.dir}/tsdb"
    with open(cluster.slurm_dir / "prometheus.log", "w") as log:
        cluster.start(
            *nobody, "prometheus-node-exporter", "--web.listen-address=127.0.0.1:9100", *collector, stderr=log
        )
        cluster.start(
            "prometheus", f"--config.file={config}", "--web.listen-address=127.0.0.1:9090", storage, stderr=log
        )


def ask(cluster, *queries):
    ran = cluster.run(sys.executable, "-c", ASK, *queries)
    assert ran.returncode == 0, ran.stderr
    return dict(zip(queries, json.loads(ran.stdout), strict=True))


def values(cluster, query, label="node"):
    return {series["metric"].get(label): float(series["value"][1]) for series in ask(cluster, query)[query]}


def wait_for(cluster, query):
    def has_data():
        return "=>" in cluster.run("promtool", "query", "instant", "http://127.0.0.1:9090", query).stdout

    cluster.wait(has_data, query)


def dashboard_queries():
    dashboard = json.loads((ROOT / "etc/grafana/dashboard.json").read_text())
    node = next(variable for variable in dashboard["templating"]["list"] if variable["name"] == "node")
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", node["query"]).groups()
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ())]
    assert len(queries) > 20 and all("$node" in query for query in queries)
    return [f'{metric}{{{label}!=""}}', *(query.replace("$node", node["allValue"]) for query in queries)]


def test_a_fault_fires_its_alert_and_every_dashboard_query_has_data(cluster):
    machine, textfile = cluster["node01"], cluster.dir / "textfiles/gpuhc.prom"
    textfile.parent.mkdir()
    start_prometheus(cluster, textfile.parent)
    cluster.configure(prometheus={"textfile": str(textfile)}, load={"tests": ["probe"]})
    assert helpers.result(cluster) == "resumed"
    helpers.wait_responding(cluster)
    cluster.env["SBATCH_JOB_NAME"] = HOSTILE
    helpers.start_job(cluster, gpus=2)
    cluster.health_check("node01")
    wait_for(cluster, "sum(gpuhc_gpu_jobs) == 2 and on () gpuhc_node_health == 0")
    assert values(cluster, "ALERTS{alertstate='firing'}") == {}

    with machine.changing() as hardware:
        hardware.gpus[3].temperature, hardware.gpus[5].name = 88, 'H100 "a\\b"'
    machine.log(f"NVRM: Xid (PCI:{hardware.gpus[0].address}): 13, pid=4021, name={HOSTILE}, Graphics Exception")
    helpers.break_node(cluster, "double-bit-error", gpu=2)
    wait_for(cluster, 'ALERTS{alertname="GpuhcGpuHot", node="node01", gpu="3", alertstate="pending"}')
    wait_for(cluster, 'ALERTS{alertname="GpuhcGpuFailure"}')
    assert values(cluster, 'ALERTS{alertname="GpuhcGpuFailure", node="node01", alertstate="firing"}', "gpu") == {"2": 1}
    assert values(cluster, "gpuhc_gpu_health > 0", "gpu") == {"2": 3, "3": 1}
    assert values(cluster, "gpuhc_gpu_temperature_celsius >= gpuhc_gpu_temperature_limit_celsius", "gpu") == {"3": 88}
    assert values(cluster, "increase(gpuhc_xids_total[1h]) > 0", "code").keys() == {"13", "48", "63", "94"}
    assert values(cluster, "gpuhc_gpu_xids_total > 0", "gpu") == {"0": 1, "2": 3}
    assert values(cluster, "gpuhc_gpu_diag_status{level='3'}", "gpu") == dict.fromkeys("01234567", 0)
    assert values(cluster, "gpuhc_gpu_info{gpu='5'}", "model") == {'H100 "a\\b"': 1}
    assert values(cluster, "node_textfile_scrape_error") == {None: 0}
    assert "forged" not in textfile.read_text()

    # Some panels leave out zeros. Two tables need more than this node has, and tests/node/test_dashboard.py fills them.
    empty = [query.replace("> 0", ">= 0") for query, series in ask(cluster, *dashboard_queries()).items() if not series]
    lacking = [re.search(r"gpuhc_\w+", query)[0] for query, series in ask(cluster, *empty).items() if not series]
    assert lacking == ["gpuhc_common_cause", "gpuhc_gpu_withheld"]
    checked = cluster.run("sh", "-c", 'promtool check metrics <"$0"', str(textfile))
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")


def test_promtool_passes_the_tests_of_every_rule(sandbox):
    tests = RULES.with_name("alerts_test.yml")
    ran = sandbox.run("promtool", "test", "rules", str(tests))
    assert ran.returncode == 0, ran.stdout + ran.stderr
    alerts = set(re.findall(r"alert: (\w+)", RULES.read_text()))
    assert alerts == set(re.findall(r"- alertname: (\w+)", tests.read_text()))
    assert alerts == set(re.findall(r"`(Gpuhc\w+)`", (ROOT / "docs/reference/metrics.md").read_text()))
