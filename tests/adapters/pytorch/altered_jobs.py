"""Jobs on a torch that is not as it was built: one lacks private names, and one pretends to have a GPU. See cases.py.

They make their adapter themselves, after the change and after their model.
"""

import os
from types import SimpleNamespace

import cases
import torch
from torch import nn

from collector import Client


def train(model, steps, within=lambda step: None):
    from collector import TorchAdapter

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with Client(run=os.environ["OPCOLLECTOR_EXEC_RUN"], profile_every=0) as client, TorchAdapter(client):
        for step in range(steps):
            within(step)
            model(torch.ones(2, 4)).sum().backward()
            optimizer.step()


def without_the_buffer_broadcast():
    del torch.distributed._broadcast_coalesced
    train(nn.Linear(4, 4), 6)


def without_the_profilers_switch():
    del torch.autograd._enable_record_function
    train(nn.Linear(4, 4), 6)


def with_another_module_call():
    original = nn.Module.__call__
    nn.Module.__call__ = lambda self, *args: original(self, *args)
    train(nn.Linear(4, 4), 6)


class Accumulating(torch.optim.Optimizer):
    """As Accelerate's: it never calls `Optimizer.__init__`, and updates on every second call."""

    def __init__(self, inner):
        self.inner, self.calls = inner, 0

    def step(self):
        self.calls += 1
        if self.calls % 2 == 0:
            self.inner.step()


@cases.ranks(2)
def attached_last():
    from collector import TorchAdapter

    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
    inner = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.optim.lr_scheduler.StepLR(inner, 1)  # it replaces `step` on the optimizer itself
    optimizer = Accumulating(inner)
    with Client(run="attached_last") as client, TorchAdapter(client):
        for _ in range(6):
            model(torch.ones(2, 4)).sum().backward()
            optimizer.step()


class Gpu:
    """Its clock moves only by the work that it is given, and it is always two steps behind the host."""

    def __init__(self):
        self.clock_ms = 0
        self.step = 0
        self.is_capturing = False
        self.calls_during_capture = 0
        self.retries = 7

    def touch(self):
        self.calls_during_capture += self.is_capturing

    def work(self, milliseconds):
        self.clock_ms += milliseconds


class Event:
    def __init__(self, gpu):
        self.gpu = gpu

    def record(self, _stream):
        self.gpu.touch()
        self.time_ms, self.step = self.gpu.clock_ms, self.gpu.step

    def query(self):
        self.gpu.touch()
        return self.gpu.step >= self.step + 2

    def elapsed_time(self, end):
        assert end.query()
        return end.time_ms - self.time_ms


class GpuWeight(nn.Parameter):
    is_cuda = True
    device = torch.device("cuda", 0)


def pretend_gpu():
    gpu = Gpu()

    def statistics(_index):
        allocated = {"all": {"current": 1000, "peak": 3000}}
        reserved = {"all": {"current": 4000}}
        return {"allocated_bytes": allocated, "reserved_bytes": reserved, "num_alloc_retries": gpu.retries}

    class Graph:
        def capture_begin(self):
            gpu.is_capturing = True

        def capture_end(self):
            gpu.is_capturing = False

    torch.backends.cuda.is_built = lambda: True
    torch.cuda.CUDAGraph = Graph
    torch.cuda.Event = lambda enable_timing: Event(gpu)
    torch.cuda.current_stream = lambda _index: "stream"
    torch.cuda.get_device_properties = lambda _index: SimpleNamespace(total_memory=8000)
    torch.cuda.memory_stats_as_nested_dict = statistics
    return gpu


def simulated_gpu():
    """Step 6 captures a whole update in a graph. Returns how many calls reached the GPU meanwhile."""
    gpu = pretend_gpu()

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = GpuWeight(torch.ones(1), requires_grad=False)
            self.layer = nn.Linear(4, 4)

        def forward(self, inputs):
            gpu.work(30)
            outputs = self.layer(inputs)
            outputs.register_hook(lambda _: gpu.work(50))
            return outputs

    def within(step):
        gpu.step = step
        gpu.work(5)
        cases.pause(100)  # memory is read ten times a second
        if step == 4:
            gpu.retries += 2
        if step == 6:
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin()
            model(torch.ones(2, 4)).sum().backward()
            torch.optim.SGD(model.layer.parameters(), lr=0.1).step()
            graph.capture_end()

    model = Model()
    train(model, 12, within)
    return gpu.calls_during_capture


def doctor():
    from collector.adapters.pytorch.doctor import checks

    return list(checks())


if __name__ == "__main__":
    cases.main(globals())
