"""MaxText's own elasticity on simulated Pathways slices, from the manifest that ships."""

import re
import sys
from pathlib import Path

import pytest
import yaml

from tests.frameworks import runs
from tests.frameworks.tiny_maxtext import ENV, plain, tiny


def test_it_passes_a_drill_grows_back_and_shows_no_step(apply, sandbox, tmp_path, records):
    shipped = yaml.safe_load((runs.EXAMPLES / "maxtext" / "job.yaml").read_text())["spec"]
    (trainer,) = shipped["template"]["spec"]["containers"]
    arguments = [*trainer["args"], *tiny(tmp_path, records), "skip_jax_distributed_system=true"]
    job = apply(
        runtime=shipped["runtime"],
        selfManaged=shipped["selfManaged"],
        slices=(shipped["slices"]["min"], shipped["slices"]["max"]),
        devicesPerHost=1,
        command=trainer["command"],
        container={"args": arguments, "env": runs.container_env(ENV)},
    )
    job.patience = 500
    job.until(lambda status: status.active_slices == 3)
    head = job.head()

    def logged():
        found = re.findall(r"completed step: (\d+),.*? loss: ([\d.]+)", job.log(head))
        return [(int(step), float(loss)) for step, loss in found]

    job.until(lambda _: len(logged()) > 30, "MaxText to train")
    job.cordon()
    drill = runs.python(
        Path(sys.executable).with_name("reslice"),
        "drill",
        job.name,
        "--yes",
        "--timeout=150",
        env={"KUBECONFIG": str(sandbox.config.kubeconfig)},
    )
    assert (drill.returncode, "training goes on" in drill.stdout) == (0, True), job.post_mortem()
    job.cordon(False)
    status = job.until(lambda status: status.resize_count == 2, "growth")
    assert [(resize.from_, resize.to) for resize in status.resizes] == [(3, 2), (2, 3)]
    before = len(logged())
    job.until(lambda _: len(logged()) > before + 300, "MaxText to train on")
    assert "step" not in job.resource()["status"]

    taken = logged()
    job.delete()
    same = "per_device_batch_size=1", "learning_rate_schedule_steps=150001"
    expected = plain(tmp_path, records, *same, f"steps={max(taken)[0] + 1}", devices=3)
    assert [loss for _, loss in taken] == pytest.approx([expected[step + 1] for step, _ in taken], abs=2e-3)
