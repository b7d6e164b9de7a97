"""examples/pytorch_ddp.py on four ranks, under `opcollector exec` and torchrun."""

import subprocess
from contextlib import contextmanager

import pytest

from collector import QueryClient
from collector.model.sampling import draw
from tests.adapters.pytorch.runs import counts_by_step, summary, top, under_exec
from tests.daemons import ROOT, environment, wait_until

pytestmark = pytest.mark.interop

RANKS = [f"rank-{rank}" for rank in range(4)]


@pytest.fixture
def start_job(python, daemon):
    @contextmanager
    def start(run, *flags, profile_every):
        torchrun = [python, "-m", "torch.distributed.run", "--nproc-per-node", 4]
        loopback = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
        script = [ROOT / "examples/pytorch_ddp.py", *flags]
        command = under_exec(daemon.address, run, *torchrun, *loopback, *script, profile_every=profile_every)
        env = environment({"OMP_NUM_THREADS": "1"})
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
            try:
                yield process
            finally:
                process.terminate()  # torchrun passes it on to the ranks

    return start


def test_four_ranks_profile_the_same_steps_and_the_heaviest_op_has_its_function(start_job, daemon):
    with start_job("ddp", "--steps", 30, profile_every=3) as job:
        output, _ = job.communicate(timeout=500)
    assert job.returncode == 0
    assert output.startswith("step 0: loss")

    found = summary(daemon, "ddp")
    assert (found.workers, found.steps, found.failed_steps) == (4, 30, 0)
    sampled = {step: 3 for step in range(30) if draw("ddp", step) < 1 / 3}
    assert counts_by_step(daemon, "ddp", "aten::addmm") == dict.fromkeys(RANKS, sampled)
    rows = top(daemon, "ddp")
    assert rows["gloo:all_reduce"].kind == "collective"
    assert rows["gloo:all_reduce"].count >= 4 * len(sampled)

    def holders(node, function=""):
        """Each leaf's time, with the innermost function of the example above it."""
        if node["name"].startswith("pytorch_ddp.py:"):
            function = node["name"]
        for child in node.get("children", ()):
            yield from holders(child, function)
        if function and not node.get("children"):
            yield int(node.get("total_exec_micros", 0)), function

    view = daemon.json("view", "code", "ddp", "--max-depth", 100, "--account-type-regexes", "aten::(addmm|mm|relu)")
    assert "mix_features" in max(holders(view))[1]


def test_a_fault_injected_halfway_is_diagnosed_while_the_job_runs(start_job, daemon):
    flags = ["--steps", 100_000, "--slow-rank", 2, "--slow-from", 20]
    with start_job("faulty", *flags, profile_every=1) as job, QueryClient(daemon.address) as queries:

        def diagnosis():
            assert job.poll() is None
            found = summary(daemon, "faulty")
            return found and found.steps >= 40 and [w for w in queries.stragglers("faulty").workers if w.straggler]

        wait_until(diagnosis, timeout=500)
        rows = [row for row in daemon.json("stragglers", "faulty") if row["straggler"]]
        assert job.poll() is None
    assert [(row["worker"], row["cause"], row["op"]) for row in rows] == [("rank-2", "op", "aten::sort")]
    assert rows[0]["line"].endswith(":check_weights")
    assert abs(rows[0]["since_step"] - 20) <= 2
