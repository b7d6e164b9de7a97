"""Records a DistributedDataParallel job on gloo with one injected fault, as a Kineto trace for each rank.

Run it with a Python that has torch:

    python tests/analysis/diagnosis/record_ddp.py OUT --ranks 3 --fault input --rank 1 --first-step 12

Every rank sleeps for most of each step, so that a few ranks on a few cores disturb each other little.
A fault is sized by the steps before it, so it stands out however busy the machine is.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.profiler import ProfilerActivity, profile, schedule

FAULTS = {
    "none": "nothing",
    "op": "the rank sorts a large tensor",
    "input": "the rank's dataset sleeps",
    "gap": "the rank sleeps outside any op",
    "all-op": "every rank sorts a large tensor",
    "all-input": "every rank's dataset sleeps",
    "all-gap": "every rank sleeps outside any op",
}
WARM_UP_STEPS = 3


class Samples(torch.utils.data.Dataset):
    delay_seconds = 0.0

    def __len__(self) -> int:
        return 1_000_000

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(self.delay_seconds)
        return torch.randn(8, 48, 96)


SCORES = torch.rand(200_000)


def rank_scores(seconds: float) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        torch.sort(SCORES)


def train(rank: int, args: argparse.Namespace, rendezvous: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=args.ranks)
    layers = nn.TransformerEncoderLayer(96, 4, 256, dropout=0.0, activation="gelu", batch_first=True)
    model = nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=args.bucket_mb)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    samples = Samples()
    batches = iter(torch.utils.data.DataLoader(samples, batch_size=None))
    with profile(
        activities=[ProfilerActivity.CPU],
        schedule=schedule(wait=WARM_UP_STEPS - 1, warmup=1, active=args.steps, repeat=1),
        on_trace_ready=lambda done: done.export_chrome_trace(str(args.out / f"rank-{rank}.json.gz")),
        with_stack=args.stacks,
    ) as profiler:
        longest_seconds = 0.0
        for step in range(WARM_UP_STEPS + args.steps):
            began = time.monotonic()
            delay_seconds = args.times * longest_seconds
            struck = step >= args.first_step and (rank == args.rank or args.fault.startswith("all-"))
            fault = args.fault.removeprefix("all-") if struck else "none"
            samples.delay_seconds = delay_seconds if fault == "input" else 0.0
            time.sleep(args.sleep_ms / 1000)
            loss = model(next(batches)).square().mean()
            rank_scores(delay_seconds if fault == "op" else 0)
            if fault == "gap":
                time.sleep(delay_seconds)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if WARM_UP_STEPS <= step < args.first_step:
                longest_seconds = max(longest_seconds, time.monotonic() - began)
            profiler.step()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--steps", type=int, default=24, help=f"recorded steps, numbered from {WARM_UP_STEPS}")
    parser.add_argument("--fault", choices=FAULTS, default="none", help="; ".join(map(": ".join, FAULTS.items())))
    parser.add_argument("--rank", type=int, default=1)
    parser.add_argument("--first-step", type=int, default=12)
    parser.add_argument("--sleep-ms", type=float, default=60)
    parser.add_argument("--times", type=float, default=3, help="how many of the longest healthy step a fault adds")
    parser.add_argument("--bucket-mb", type=float, default=25, help="a small value gives overlapping collectives")
    parser.add_argument("--stacks", action="store_true")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(train, (args, f"{folder}/rendezvous"), args.ranks, start_method="fork")


if __name__ == "__main__":
    main()
