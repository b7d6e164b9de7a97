"""Jobs for a real GPU. See cases.py; the first process never touches CUDA, so that it can fork."""

import itertools
import time

import cases
import torch
from torch import distributed, nn

WIDTH = 4096


def _model():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4))).cuda()


def _train(model, steps, before=lambda: None):
    """The host runs ahead. Returns each step's time by the job's own events, and the last loss."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    inputs = torch.randn(WIDTH, WIDTH, device="cuda")
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(steps + 1)]
    marks[0].record()
    for mark in marks[1:]:
        before()
        optimizer.zero_grad()
        loss = model(inputs).square().mean()
        loss.backward()
        optimizer.step()
        mark.record()
    torch.cuda.synchronize()
    steps_ms = [begin.elapsed_time(end) for begin, end in itertools.pairwise(marks)]
    return {"steps_ms": steps_ms, "loss": loss.item(), "peak_bytes": torch.cuda.max_memory_allocated()}


def training():
    return _train(_model(), 40)


def launches():
    """Small kernels, whose launches CUPTI would slow if it stayed. Returns the time of each step."""
    model, inputs = nn.Linear(8, 8).cuda(), torch.ones(8, device="cuda")
    optimizer, times_s = torch.optim.SGD(model.parameters(), lr=0.0), []
    for _ in range(60):
        start_s = time.perf_counter()
        for _ in range(5000):
            inputs.neg_()
        model(inputs).sum().backward()
        torch.cuda.synchronize()
        times_s.append(time.perf_counter() - start_s)
        optimizer.step()
    return times_s


def graph():
    """Captures a whole update, within a step that is profiled."""
    model, inputs = _model(), torch.ones(8, WIDTH, device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def update():
        loss = model(inputs).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(4):
            optimizer.zero_grad()
            update()
    torch.cuda.current_stream().wait_stream(side)

    captured = torch.cuda.CUDAGraph()
    optimizer.zero_grad()
    with torch.cuda.graph(captured):
        loss = update()
        time.sleep(6)  # long enough for a pulse
    for _ in range(3):
        captured.replay()
    return loss.item()


@cases.ranks(2)
def nccl():
    rank = distributed.get_rank()
    torch.cuda.set_device(rank)
    model = nn.parallel.DistributedDataParallel(_model(), process_group=distributed.new_group(backend="nccl"))

    def delay():
        if rank == 1:
            torch.cuda.synchronize()
            cases.pause(200)

    _train(model, 20, delay)


def doctor():
    from collector.adapters.pytorch.doctor import checks

    return list(checks())


if __name__ == "__main__":
    cases.main(globals())
