"""examples/pytorch_ddp.py on four ranks, under `opcollector exec` and torchrun."""

import io
import math
import subprocess
from contextlib import contextmanager

import pytest

from collector import QueryClient
from collector.formats.tfprof.snapshot import read_snapshot
from collector.model.settings.sampling import draw
from collector.model.watching.lines import line_of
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

    # By its weights, since on a crowded machine any op may take the longest.
    out = io.BytesIO()
    with QueryClient(daemon.address) as queries:
        queries.export_profile("ddp", out)
    products = [op for part in read_snapshot(out.getvalue(), worker="") for op in part.ops if op.type == "aten::addmm"]
    heaviest = max(products, key=lambda op: math.prod(op.input_shapes[-1].dims))
    assert line_of(heaviest.stack).endswith(":mix_features")


def test_a_fault_injected_halfway_is_diagnosed_while_the_job_runs(start_job, daemon):
    flags = ["--steps", 100_000, "--slow-rank", 2, "--slow-from", 20]
    with start_job("faulty", *flags, profile_every=3) as job, QueryClient(daemon.address) as queries:

        def blaming_the_sort():
            """A crowded machine adds true findings of its own, and hides this one for longer."""
            assert job.poll() is None
            found = summary(daemon, "faulty")
            findings = queries.diagnose("faulty").findings if found and found.steps >= 40 else []
            stragglers = [one for one in findings if one.kind == "straggler" and one.HasField("since_step")]
            return [one for one in stragglers if one.op == "aten::sort"]

        (finding,) = wait_until(blaming_the_sort, timeout=500)
    assert (finding.workers, finding.cause) == (["rank-2"], "op")
    assert finding.line.endswith(":check_weights")
    assert 10 <= finding.since_step <= 30
