"""Small PyTorch jobs, run in torch's environment: `python jobs.py JOB`.

Those that make no adapter are unchanged scripts, for `opcollector exec`. Each step of `Model` has two `aten::addmm`.
"""

import cProfile
import json
import os
import pstats
import random
import signal
import sys
import tempfile
import threading
import time

import torch
from torch import nn
from torch.profiler import profile, record_function, schedule


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, 4, 3)
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(144, 16), nn.ReLU(), nn.Linear(16, 4))

    def forward(self, images):
        return self.body(self.convolution(images))


torch.manual_seed(0)
torch.set_num_threads(1)
model = Model()
images = torch.randn(8, 3, 8, 8)


def sgd(module=model):
    return torch.optim.SGD(module.parameters(), lr=0.01)


def train(optimizer, steps=1, forward=model):
    for _ in range(steps):
        optimizer.zero_grad()
        loss = forward(images).square().mean()
        loss.backward()
        optimizer.step()
    return loss.item()


def adapter(run, profile_every=1, **options):
    from collector import Client, TorchAdapter

    return TorchAdapter(Client(run=run, worker="w", profile_every=profile_every), **options)


def products(profiler):
    return sum(event.name == "aten::addmm" for event in profiler.events())


def plain():
    print(train(sgd(), 8))
    print("to stderr", file=sys.stderr)
    sys.exit(7)


def beside_torch():
    optimizer = sgd()
    train(optimizer)
    with adapter("ours"):
        for _ in range(3):
            optimizer.zero_grad()
            model(images).square().mean().backward()
            optimizer.step()
    with profile(with_flops=True, with_stack=True) as theirs:
        for _ in range(3):
            optimizer.zero_grad()
            model(images).square().mean().backward()
            optimizer.step()
    theirs.export_chrome_trace(sys.argv[2])
    rows = theirs.key_averages()
    print(json.dumps({row.key: [row.count, row.flops] for row in rows if row.key.startswith("aten::")}))


def users_profilers():
    """Prints how many products each profiler saw."""
    optimizer, seen = sgd(), {}
    with adapter("block"):
        train(optimizer)
        with profile() as profiler:
            train(optimizer, 2)
        train(optimizer, 2)
    seen["block"] = products(profiler)

    cycles = seen["schedule"] = []
    plan = schedule(wait=2, warmup=2, active=1, repeat=2)
    with adapter("schedule"), profile(schedule=plan, on_trace_ready=lambda p: cycles.append(products(p))) as profiler:
        for _ in range(12):
            train(optimizer)
            profiler.step()
    if not hasattr(profiler, "acc_events"):  # torch 2.4 always adds the events of earlier cycles
        cycles[1] -= cycles[0]

    def on_another_thread():
        with profile() as profiler:
            model(images)
        seen["thread"] = products(profiler)

    with adapter("thread"):
        thread = threading.Thread(target=on_another_thread)
        thread.start()
        thread.join()
        train(optimizer, 2)

    with adapter("legacy"):
        with torch.autograd.profiler_legacy.profile() as profiler:
            train(optimizer)
        train(optimizer, 2)
    seen["legacy"] = sum(event.name == "aten::addmm" for event in profiler.function_events)

    with adapter("cprofile"):
        with cProfile.Profile() as profiler:
            train(optimizer, 2)
        train(optimizer, 2)
    calls = pstats.Stats(profiler).stats
    seen["cprofile"] = sum(row[1] for key, row in calls.items() if key[0] == __file__ and key[2] == "forward")
    print(json.dumps(seen))


def profiler_warming_up_first():
    with profile(schedule=schedule(wait=0, warmup=2, active=2, repeat=1)) as profiler:
        optimizer = sgd()
        for _ in range(6):
            train(optimizer)
            profiler.step()
    print(products(profiler))


class Probe(torch.utils.data.Dataset):
    """Each item says whether its ops and calls were recorded."""

    def __len__(self):
        return 4

    def __getitem__(self, _index):
        return images[0], sys.getprofile() is not None


def loader():
    optimizer = sgd()
    for start_method in ("fork", "fork", "spawn"):
        workers = 2 if start_method == "fork" else 1
        batches = torch.utils.data.DataLoader(Probe(), 2, num_workers=workers, multiprocessing_context=start_method)
        for batch, followed in batches:
            assert not followed.any()
            model(batch).sum().backward()
            optimizer.step()


def compiled():
    """Prints how often each of the two was compiled, and the loss."""
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    optimizer = torch.optim.Adam(model.parameters())
    forward = torch.compile(model, backend=backend, fullgraph=True)
    update = torch.compile(lambda: optimizer.step(), backend=backend)
    for _ in range(5):
        loss = forward(images).square().mean()
        loss.backward()
        update()
    print(len(graphs), loss.item())


class Wrapper(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner = inner

    def step(self):
        self.inner.step()
        torch.ones(1).neg()


def loops():
    """Each loop is a run of its own."""
    optimizer = sgd()
    with adapter("accumulation"):
        for batch in range(12):
            model(images).sum().backward()
            if batch % 4 == 3:
                optimizer.step()
    with adapter("two-optimizers"):
        first, second = sgd(model.convolution), sgd(model.body)
        for _ in range(4):
            model(images).sum().backward()
            first.step()
            second.step()
    with adapter("wrapper"):
        train(Wrapper(sgd()), 3)
    with adapter("second-phase", first_step=100):
        train(sgd(), 2)
        train(optimizer, 11)
    with adapter("new-optimizers"):
        for steps in (2, 1, 1, 2):
            train(sgd(), steps)
    with adapter("annotated"), record_function("epoch"):
        for _ in range(3):
            with record_function("iteration"):
                train(optimizer)
    with adapter("in-thread"):
        thread = threading.Thread(target=train, args=(optimizer, 20))
        thread.start()
        thread.join()
        train(optimizer, 2)
    with adapter("evaluation"):
        train(optimizer)
        while torch.autograd._profiler_enabled():
            json.dumps({})
        train(optimizer, 2)
    with adapter("inference") as steps, torch.inference_mode():
        for number in (None, None, 10, None):
            with steps.step(number):
                model(images)
        try:
            with steps.step():
                model(images)
                raise ValueError("bad request")
        except ValueError:
            pass
    with adapter("explicit-training") as steps:
        for _ in range(2):
            with steps.step():
                train(optimizer, 3)


def no_temporary_folder():
    optimizer = sgd()
    tempfile.tempdir = os.path.join(os.devnull, "absent")
    train(optimizer, 3)
    tempfile.tempdir = None
    train(optimizer)


def failing():
    train(sgd(), 2)
    model(images)
    raise ValueError("the loss is not finite")


def interrupted():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    train(sgd(), 2)
    print("ready", flush=True)
    time.sleep(600)


def interrupted_often():
    """Survives Ctrl-C at many points, most of them within the adapter, and then runs four calm steps."""
    optimizer, delays = sgd(), random.Random(0)
    train(optimizer)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with adapter("stormy"):
        for _ in range(100):
            try:
                signal.setitimer(signal.ITIMER_REAL, delays.uniform(0.001, 0.02))
                for _ in range(200):  # bounded, since Python ignores an exception in a finalizer
                    train(optimizer)
            except KeyboardInterrupt:
                torch.set_grad_enabled(True)
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
    with adapter("calm"):
        train(optimizer, 4)
    print(torch.autograd._profiler_enabled(), sys.getprofile())


def _rank(rank, rendezvous):
    torch.distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    train(sgd(), 3, nn.parallel.DistributedDataParallel(model))
    torch.distributed.destroy_process_group()


def forked_ranks():
    torch.multiprocessing.start_processes(_rank, (sys.argv[2],), nprocs=2, start_method="fork")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
