"""transformers, Accelerate, Lightning and DeepSpeed under `exec`. The jobs are in trainer_jobs.py."""

from pathlib import Path

import pytest

from tests.adapters.pytorch.runs import asleep_ms, counts_by_step, noted, run_cases, steps_of

pytestmark = pytest.mark.interop

JOBS = Path(__file__).with_name("trainer_jobs.py")
TRAINERS = ["transformers_trainer", "accelerator", "lightning_trainer", "zero"]
RESUMED = [f"{case}_resumed" for case in TRAINERS]


@pytest.fixture(scope="module")
def steps(outside, daemon, folder):
    cases = [*TRAINERS, *RESUMED, "zero_3", "generation"]
    env = {"HF_HUB_OFFLINE": "1", "TRITON_CACHE_DIR": str(folder)}
    assert "opcollector: a " not in run_cases(outside("torch"), JOBS, daemon, folder, *cases, env=env).stderr
    return lambda case, rank=0: steps_of(daemon, case)[f"rank-{rank}"]


def with_time_in(phase, steps):
    return [step["step"] for step in steps if step[f"{phase}_ns"]]


@pytest.mark.parametrize("case", [*TRAINERS, "zero_3"])
def test_steps_are_numbered_as_the_trainer_numbers_them(steps, folder, case):
    assert [step["step"] for step in steps(case)] == noted(folder, case) == list(range(6))
    for phase in ("forward", "backward", "optimizer"):
        assert with_time_in(phase, steps(case)) == list(range(6))


@pytest.mark.parametrize("case", RESUMED)
def test_numbers_go_on_after_a_resume(steps, folder, case):
    assert [step["step"] for step in steps(case)] == noted(folder, case) == list(range(4, 11))
    assert [step["step"] for step in steps(case) if step["profiled"]] == [7, 8, 9]


@pytest.mark.parametrize("case", TRAINERS)
def test_the_checkpoint_after_four_steps_is_in_the_next(steps, case):
    assert with_time_in("checkpoint", steps(case)) == [4]


@pytest.mark.parametrize("case", ["transformers_trainer", "lightning_trainer"])
def test_the_evaluation_after_three_steps_is_in_the_next(steps, case):
    assert with_time_in("evaluation", steps(case)) == [3]


def test_lightnings_training_step_is_forward_though_the_optimizer_calls_it(steps):
    assert min(step["forward_ns"] for step in steps("lightning_trainer")) >= 2 * 20e6


def test_a_zero_step_has_the_ops_of_both_its_micro_batches(steps, daemon):
    assert counts_by_step(daemon, "zero", "aten::addmm")["rank-0"] == {3: 4, 4: 4, 5: 4}


@pytest.mark.parametrize("case", ["zero", "zero_3"])
def test_under_zero_the_fast_rank_waits_for_the_slow_one(steps, case):
    assert asleep_ms(steps(case), outside="wait_ns") < 150 / 4
    assert min(step["duration_ns"] - step["wait_ns"] for step in steps(case, rank=1)[1:]) >= 150e6


def test_each_generated_token_is_a_step(steps):
    assert [step["step"] for step in steps("generation")] == list(range(5))
