"""The alerts and the dashboard, with the real promtool and Prometheus."""

import json
import re
import subprocess
from contextlib import suppress
from pathlib import Path
from string import Template

import pytest
import urllib3
import yaml

from reslice_sandbox.processes import free_port, tied_to_parent
from reslice_sandbox.sandbox import wait_for
from tests.support.commands import reslice

ROOT = Path(__file__).parents[2]
PROGRAMS, FILES = ROOT / "build/prometheus/usr/bin", ROOT / "charts/reslice/files"
ALERTS, CASES = FILES / "alerts.yaml", Path(__file__).with_name("alerts.test.yaml")


@pytest.mark.parametrize("arguments", [("check", "rules", ALERTS), ("test", "rules", CASES)], ids=["check", "test"])
def test_promtool_accepts_the_alerts(arguments):
    done = subprocess.run([PROGRAMS / "promtool", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_alert_has_a_case():
    assert set(re.findall(r"alert: (\w+)", ALERTS.read_text())) == set(
        re.findall(r"alertname: (\w+)", CASES.read_text())
    )


@pytest.fixture
def prometheus(sandbox, tmp_path):
    """A function from a path of its API, and parameters, to the answer's data."""
    address, (operator,) = f"127.0.0.1:{free_port()}", sandbox.ready_operators()
    scrape = {"job_name": "reslice", "static_configs": [{"targets": [f"{operator['status']['podIP']}:8080"]}]}
    settings = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    path = tmp_path / "prometheus.yaml"
    path.write_text(yaml.dump({"global": settings, "rule_files": [str(ALERTS)], "scrape_configs": [scrape]}))
    options = f"--config.file={path}", f"--storage.tsdb.path={tmp_path}/data", f"--web.listen-address={address}"

    def ask(route, **parameters):
        with suppress(urllib3.exceptions.HTTPError):
            answer = urllib3.request("GET", f"http://{address}/api/v1/{route}", fields=parameters)
            assert answer.status in (200, 503), answer.data
            return answer.json()["data"] if answer.status == 200 else None

    with subprocess.Popen(tied_to_parent([PROGRAMS / "prometheus", *options]), stderr=subprocess.DEVNULL) as server:
        try:
            wait_for(lambda: ask("targets"), "Prometheus")
            yield ask
        finally:
            server.kill()


def test_during_a_drill_every_query_of_the_dashboard_has_data_and_a_failure_raises_its_alert(
    apply, sandbox, prometheus
):
    job = apply(slices=(2, 3), checkpoint={"everySteps": 20})
    job.training(3)
    drill = reslice("--kubeconfig", sandbox.config.kubeconfig, "drill", job.name, "--yes")
    assert drill.code == 0, drill

    dashboard = json.loads((FILES / "dashboard.json").read_text())
    chosen = {"namespace": "default", "etj": job.name}
    for variable in (each for each in dashboard["templating"]["list"] if each["type"] == "query"):
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        offered = prometheus(f"label/{label}/values", **{"match[]": Template(series).substitute(chosen)})
        assert chosen[variable["name"]] in offered
    queries = [Template(each["expr"]).substitute(chosen) for panel in dashboard["panels"] for each in panel["targets"]]
    assert queries
    for query in [*queries, f'reslice_resizes_total{{etj="{job.name}"}} > 0']:
        job.until(lambda _, query=query: prometheus("query", query=query)["result"], query)
    assert {rule["health"] for group in prometheus("rules")["groups"] for rule in group["rules"]} == {"ok"}

    def firing():
        return [each["annotations"]["summary"] for each in prometheus("alerts")["alerts"] if each["state"] == "firing"]

    assert not firing()
    (job.directory / "raise").write_text("INVALID_ARGUMENT: a mistake in the script")
    assert wait_for(firing, "an alert") == [f"default/{job.name} has failed."]
