"""A job under `exec`, with every step profiled, computes and compiles what it does alone."""

import itertools
import subprocess
from pathlib import Path

import pytest

from tests.adapters.pytorch.runs import JOB_ENVIRONMENT, noted, run_cases, steps_of
from tests.daemons import environment

pytestmark = pytest.mark.interop

JOBS = Path(__file__).with_name("unchanged_jobs.py")
COMPILED = ["compiled_module", "compiled_with_breaks", "compiled_step", "compiled_ddp"]
CASES = ["losses", "ddp_losses", *COMPILED, "conversions", "own_signal_handler", "own_work_class"]


@pytest.fixture(scope="module")
def alone(python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    subprocess.run([python, JOBS, folder, *CASES], env=environment(JOB_ENVIRONMENT), check=True, timeout=550)
    return folder


@pytest.fixture(scope="module")
def followed(python, daemon, folder):
    return run_cases(python, JOBS, daemon, folder, *CASES, profile_every=1)


@pytest.mark.parametrize("case", CASES)
def test_results_are_the_same_bit_for_bit(alone, followed, folder, case):
    assert noted(folder, case) == noted(alone, case)
    assert noted(folder, case)


def test_no_hook_has_failed(followed):
    assert "opcollector:" not in followed.stderr


def test_the_steps_that_were_compared_were_profiled(followed, daemon):
    assert [step["profiled"] for step in steps_of(daemon, "losses")["rank-0"]] == [True] * 6


@pytest.mark.parametrize("case", COMPILED)
def test_compiled_steps_are_seen_and_profiled_once_compiled(followed, daemon, case):
    steps = steps_of(daemon, case)["rank-0"]
    assert [step["step"] for step in steps] == list(range(5))
    assert steps[0]["compile_ns"] > 0
    assert not steps[0]["profiled"]
    assert any(step["profiled"] for step in steps[-2:])
    assert steps[-1]["backward_ns"] > 0


def test_no_session_starts_within_a_compiled_region_that_the_one_before_recorded(followed, daemon):
    # The region would end during the new session, and write into the freed memory of the old one.
    profiled = [step["profiled"] for step in steps_of(daemon, "compiled_step")["rank-0"]]
    assert (True, True) not in itertools.pairwise(profiled)
