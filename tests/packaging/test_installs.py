"""The README's and the Dockerfiles' install steps, and the demo from an installed copy, each in a new environment."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
UV = str(Path(sys.executable).parent / "uv")


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def new_environment(directory, version=None):
    """Uses this Python, unless another version is asked for. That comes from pyenv, or else from uv."""
    python = sys.executable
    if version and not sys.version.startswith(f"{version}."):
        pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
        python = next(pyenv.glob(f"versions/{version}.*/bin/python"), version)
    made = subprocess.run([UV, "venv", "--python", python, directory / "venv"], capture_output=True, text=True)
    if made.returncode and python == version:
        pytest.skip(f"there is no Python {version} here, and uv cannot get one: {made.stderr.strip()}")
    assert made.returncode == 0, made.stderr
    return directory / "venv" / "bin"


def install(programs, *arguments, cwd=ROOT):
    """Installs, and then copies in this environment's bytecode, because compiling is most of a first import.

    Python ignores bytecode unless its source file has the recorded size and time. Those match where uv has linked
    one cached file into both environments, so a package of another version is still compiled from its own source.
    """
    run(UV, "pip", "install", "--python", programs / "python", *arguments, cwd=cwd)
    ours = Path(sysconfig.get_path("purelib"))
    theirs = programs.parent / ours.relative_to(sys.prefix)
    for cache in ours.rglob("__pycache__") if theirs.exists() else ():
        target = theirs / cache.relative_to(ours)
        if target.parent.exists():
            shutil.copytree(cache, target, copy_function=shutil.copyfile, dirs_exist_ok=True)


def python_of(dockerfile):
    return re.search(r"^FROM python:(\d+\.\d+)", dockerfile.read_text(), re.MULTILINE)[1]


def follow(dockerfile, directory):
    """There is no Docker here, so COPY and RUN are carried out in a directory, with uv for pip."""
    programs, variables = new_environment(directory, python_of(dockerfile)), {}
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
            install(programs, *(variables.get(word, word) for word in words[3:]), cwd=directory)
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
@pytest.mark.ci
def test_the_examples_image_trains_as_the_script_before_the_port_and_has_no_kopf(tmp_path):
    programs = follow(ROOT / "workload/examples/nnx/Dockerfile", tmp_path)
    ported = run(programs / "python", "train.py", 100, cwd=tmp_path)
    plain = run(sys.executable, ROOT / "workload/examples/nnx/plain.py", 100)
    losses = [[float(line.split()[-1]) for line in output.splitlines()] for output in (ported, plain)]
    assert len(losses[0]) == 2
    assert losses[0] == pytest.approx(losses[1], abs=2e-4)
    assert not has(programs, "kopf")


@pytest.mark.slow
@pytest.mark.ci
def test_the_demo_runs_outside_the_checkout_from_a_wheel(tmp_path):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    programs, (wheel,) = new_environment(tmp_path), tmp_path.glob("*.whl")
    install(programs, "-c", ROOT / "constraints.txt", f"{wheel}[sandbox]")
    env = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    outcome = json.loads(run(programs / "reslice", "demo", "--json", cwd=tmp_path, env=env))
    status = outcome["job"]["status"]
    assert outcome["maxLossDifference"] < 1e-4
    assert status["phase"] == "Succeeded"
    assert [(resize["from"], resize["to"]) for resize in status["resizes"]][-2:] == [(3, 2), (2, 3)]
    assert "3→2" in (tmp_path / "reslice-report.html").read_text()


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize(
    ("version", "extra", "resolution"),
    [
        ("3.11", "sandbox", "lowest-direct"),
        ("3.11", "sandbox", "highest"),
        ("3.12", "sandbox", "highest"),
        ("3.12", "workload", "highest"),  # Flax does not hold this one's JAX back.
    ],
)
def test_an_install_with_no_constraints_trains_and_resumes(version, extra, resolution, tmp_path):
    programs = new_environment(tmp_path, version)
    install(programs, "--resolution", resolution, f".[{extra}]")
    modules = ["flax.nnx", "flax.linen", "optax", "reslice_operator.__main__", "reslice_sandbox.sandbox"]
    env = os.environ | {"RESLICE_CHECKPOINT_DIRECTORY": str(tmp_path / "checkpoints")}
    script = Path(__file__).with_name("installed_smoke.py")
    output = run(programs / "python", script, *(modules if extra == "sandbox" else ()), cwd=tmp_path, env=env)
    assert output.splitlines() == [f"0 {sum(range(16))}", f"2 {sum(range(32))}"]
    assert "is valid" in run(programs / "reslice", "validate", ROOT / "workload/examples/nnx/job.yaml")


def test_the_examples_image_has_the_jax_that_its_pathways_images_are_made_for():
    version = python_of(ROOT / "workload/examples/nnx/Dockerfile")
    pins = map(Requirement, (ROOT / "constraints.txt").read_text().splitlines())
    python = {"python_version": version, "python_full_version": f"{version}.0"}
    (jax,) = (pin for pin in pins if pin.name == "jax" and (pin.marker is None or pin.marker.evaluate(python)))
    job = yaml.safe_load((ROOT / "workload/examples/nnx/job.yaml").read_text())
    assert re.search(r"jax[-_](.+)", job["spec"]["pathways"]["version"])[1] in jax.specifier
