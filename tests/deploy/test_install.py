"""A plain install, with none of the development tools, runs the demo away from the checkout."""

import subprocess
import sys

import pytest

from tests.daemons import ROOT, environment

pytestmark = pytest.mark.interop


@pytest.fixture
def uv(outside):
    """uv installs what pip would, from its cache and in a fraction of the time."""
    return lambda *arguments: subprocess.run([outside("uv"), "-m", "uv", "--quiet", *arguments], check=True)


def check_install(uv, requirement, folder):
    programs = folder / "env/bin"
    uv("venv", "--no-project", "--python", sys.executable, programs.parent)
    uv("pip", "install", "--python", programs / "python", requirement)

    def run(program, *arguments):
        variables = environment({"TMPDIR": str(folder), "PYTHONPATH": ""})
        return subprocess.check_output([programs / program, *arguments], cwd=folder, env=variables, text=True)

    assert run("python", "-c", "import collector; print(collector.__file__)").startswith(str(programs.parent))
    printed = run("opcollector", "demo")
    assert "opcollector_step_duration_seconds_count{" in printed
    assert "Found: rank-2" in printed


def test_wheel_runs_the_demo(uv, tmp_path):
    uv("build", "--out-dir", tmp_path / "dist", ROOT)  # builds the source archive, and from that the wheel
    (wheel,) = tmp_path.glob("dist/*.whl")
    check_install(uv, wheel, tmp_path)


def test_install_from_a_git_url_runs_the_demo(uv, tmp_path):
    """This installs the last commit, so it also fails if that lacks a file."""
    check_install(uv, f"opcollector @ git+{ROOT.as_uri()}", tmp_path)
