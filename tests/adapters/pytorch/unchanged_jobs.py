"""Jobs whose results must be the same with and without `exec`. See cases.py."""

import copy
import datetime
import inspect
import io
import signal
import warnings

import cases
import torch
from cases import ranks
from torch import nn
from torch._dynamo.utils import counters
from torch.nn import functional
from torch.utils.data import DataLoader


def bits(tensor):
    return tensor.detach().numpy().tobytes().hex()


def _losses(wrap):
    """With dropout, shuffling, a weighted loss, and an evaluation that takes the transformer's fused path."""
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1)
    model, points = wrap(encoder), torch.randn(24, 5, 16)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    has_weight = "weight" in inspect.signature(functional.l1_loss).parameters
    options = {"weight": torch.rand(4, 5, 16)} if has_weight else {}
    seen = []
    for batch in DataLoader(points, 4, shuffle=True):
        loss = functional.l1_loss(model(batch), batch, **options)
        loss.backward()
        optimizer.step()
        scheduler.step()
        with torch.no_grad():
            seen += [bits(loss), bits(encoder.eval()(points))]
        encoder.train()
    return seen


def losses():
    return _losses(lambda model: model)


@ranks(2)
def ddp_losses():
    return _losses(nn.parallel.DistributedDataParallel)


class OwnCall(nn.Linear):
    """As the layers of transformers, which override `__call__`."""

    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **kwargs)


class Breaking(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = OwnCall(4, 4), nn.Linear(4, 4)

    def forward(self, inputs):
        hidden = self.first(inputs)
        torch._dynamo.graph_break()
        return self.second(hidden)


def _compiling(make_step, model):
    """Returns all that the compiler did, and the losses."""
    graphs = []

    def backend(graph, _inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes if node.op.startswith("call")])
        return graph.forward

    optimizer = torch.optim.Adam(model.parameters())
    step = make_step(model, optimizer, lambda what, **options: torch.compile(what, backend=backend, **options))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [bits(step(torch.ones(2, 4))) for _ in range(5)]
    sizes = [len(graph) for graph in graphs]
    return sizes, sum(counters["graph_break"].values()), [str(one.message) for one in caught], results


def _update(forward, update):
    def step(inputs):
        loss = forward(inputs).square().mean()
        loss.backward()
        update()
        return loss

    return step


def compiled_module():
    def make_step(model, optimizer, compiled):
        return _update(compiled(model, fullgraph=True), compiled(optimizer.step))

    return _compiling(make_step, nn.Sequential(OwnCall(4, 4), nn.ReLU()))


def compiled_with_breaks():
    return _compiling(lambda model, optimizer, compiled: _update(compiled(model), optimizer.step), Breaking())


def compiled_step():
    return _compiling(lambda model, optimizer, compiled: compiled(_update(model, optimizer.step)), Breaking())


@ranks(2)
def compiled_ddp():
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    return _compiling(lambda model, optimizer, compiled: _update(compiled(model), optimizer.step), model)


def conversions():
    """Each happens within a profiled step."""
    model, inputs = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), torch.ones(2, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def reloaded():
        file = io.BytesIO()
        torch.save(obj=(model, optimizer), f=file)
        assert b"collector" not in file.getvalue()
        file.seek(0)
        return torch.load(file, weights_only=False)[0]

    def within_device():
        with torch.device("cpu"):
            optimizer.step()
        return model

    makers = (
        lambda: copy.deepcopy(model),
        reloaded,
        within_device,
        lambda: torch.fx.symbolic_trace(model),
        lambda: torch.jit.script(model),
        lambda: torch.jit.trace(model, inputs),
        lambda: torch.export.export(model, (inputs,)).module(),
    )
    seen = []
    for make in makers:
        model(inputs).sum().backward()
        seen.append(bits(make()(inputs)))
        optimizer.step()
    return seen


def own_signal_handler():
    received = []
    signal.signal(signal.SIGURG, lambda number, _frame: received.append(number))
    model = nn.Linear(4, 4)
    step = _update(model, torch.optim.SGD(model.parameters(), lr=0.1).step)
    for _ in range(3):
        step(torch.ones(4))
        signal.raise_signal(signal.SIGURG)
    return received


def own_work_class():
    """pybind11 calls back into Python for a virtual method, and must not find our hook again and again."""

    class Done(torch.distributed.Work):
        pass

    try:
        Done().wait(datetime.timedelta(milliseconds=1))
    except RuntimeError as error:
        return type(error).__name__


if __name__ == "__main__":
    cases.main(globals())
