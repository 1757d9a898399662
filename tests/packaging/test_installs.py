"""The Dockerfiles' own install steps, and the demo from an installed copy, each in a new environment."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
UV = str(Path(sys.executable).parent / "uv")


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def new_environment(directory):
    run(UV, "venv", "--python", sys.executable, directory / "venv")
    return directory / "venv" / "bin"


def follow(dockerfile, directory):
    """There is no Docker here, so COPY and RUN are carried out in a directory, with uv for pip."""
    programs, variables = new_environment(directory), {}
    for line in dockerfile.read_text().splitlines():
        verb, *words = shlex.split(line, comments=True) or [""]
        if verb == "ARG":
            variables["$" + words[0].split("=")[0]] = words[0].split("=")[1]
        elif verb == "COPY":
            target = directory / words[-1]
            target.mkdir(parents=True, exist_ok=True)
            for source in (ROOT / word for word in words[:-1]):
                shutil.copytree(source, target, dirs_exist_ok=True) if source.is_dir() else shutil.copy(source, target)
        elif verb == "RUN":
            assert words[:3] == ["pip", "install", "--no-cache-dir"]
            run(
                UV,
                "pip",
                "install",
                "--python",
                programs / "python",
                *(variables.get(w, w) for w in words[3:]),
                cwd=directory,
            )
    shutil.rmtree(directory / "reslice-source")
    return programs


def has(programs, module):
    return (
        run(programs / "python", "-c", f"import importlib.util as u; print(bool(u.find_spec({module!r})))") == "True\n"
    )


def test_the_operators_image_has_the_operator_and_no_jax(tmp_path):
    programs = follow(ROOT / "Dockerfile", tmp_path)
    run(programs / "python", "-c", "import reslice_operator.__main__", cwd=tmp_path)
    assert "kind: JobSet" in run(programs / "reslice", "render", ROOT / "workload/examples/nnx/job.yaml")
    assert not has(programs, "jax")
    demo = subprocess.run([programs / "reslice", "demo"], capture_output=True, text=True, cwd=tmp_path)
    assert "install reslice with its `sandbox` extra" in demo.stderr


@pytest.mark.slow
def test_the_examples_image_trains_as_the_script_before_the_port_and_has_no_kopf(tmp_path):
    programs = follow(ROOT / "workload/examples/nnx/Dockerfile", tmp_path)
    ported = run(programs / "python", "train.py", 100, cwd=tmp_path)
    plain = run(sys.executable, ROOT / "workload/examples/nnx/plain.py", 100)
    losses = [[float(line.split()[-1]) for line in output.splitlines()] for output in (ported, plain)]
    assert len(losses[0]) == 2
    assert losses[0] == pytest.approx(losses[1], abs=2e-4)
    assert not has(programs, "kopf")


@pytest.mark.slow
def test_the_demo_runs_outside_the_checkout_from_a_wheel(tmp_path):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    programs, (wheel,) = new_environment(tmp_path), tmp_path.glob("*.whl")
    run(
        UV,
        "pip",
        "install",
        "--compile-bytecode",
        "--python",
        programs / "python",
        "-c",
        ROOT / "constraints.txt",
        f"{wheel}[sandbox]",
    )
    env = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    outcome = json.loads(run(programs / "reslice", "demo", "--json", cwd=tmp_path, env=env))
    status = outcome["job"]["status"]
    assert outcome["maxLossDifference"] < 1e-4
    assert status["phase"] == "Succeeded"
    assert [(resize["from"], resize["to"]) for resize in status["resizes"]][-2:] == [(3, 2), (2, 3)]
    assert "3→2" in (tmp_path / "reslice-report.html").read_text()
