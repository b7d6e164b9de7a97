"""The demo's job: data-parallel training in four processes, one of which has more to do from some step on."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import Any, NamedTuple

import numpy as np

from collector.client.transport.connection import CollectorError, Credentials
from collector.client.worker import Client
from collector.demo.model import PARAMETERS, Classifier

RUN = "demo"
WORKERS, STEPS = 4, 120
SLOW_RANK, SLOW_FROM_STEP = 2, 70
BLUR_PASSES, SLOW_BLUR_PASSES = 1, 60

_PATIENCE_SECONDS = 60


class _Shared(NamedTuple):
    gradients: Any  # a row for each rank
    losses: Any  # of rank 0, for each step that it has finished
    barrier: threading.Barrier


def train(server: str, on_progress: Callable[[int], None]) -> list[float]:
    """Runs the job to its end, telling how many steps are done. Returns the loss of each step."""
    # Each process would otherwise start a thread for every core, and they would all be in each other's way.
    os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"))
    context = multiprocessing.get_context("spawn")
    shared = _Shared(
        context.RawArray("f", WORKERS * PARAMETERS), context.RawArray("d", STEPS), context.Barrier(WORKERS)
    )
    workers = [
        context.Process(target=_work, args=(server, rank, shared), name=f"rank-{rank}") for rank in range(WORKERS)
    ]
    try:
        for worker in workers:
            worker.start()
        while (running := [worker for worker in workers if worker.is_alive()]) and not any(w.exitcode for w in workers):
            wait([worker.sentinel for worker in running], timeout=0.2)
            on_progress(sum(map(bool, shared.losses)))
        for worker in workers:
            if worker.exitcode:
                raise CollectorError(f"the demo's worker {worker.name} ended with status {worker.exitcode}")
    finally:
        for worker in workers:
            if worker.is_alive():
                worker.terminate()
                worker.join()
    return list(shared.losses)


def _work(server: str, rank: int, shared: _Shared) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its workers
    gradients = np.frombuffer(shared.gradients, np.float32).reshape(WORKERS, PARAMETERS)
    with Client(server, run=RUN, worker=f"rank-{rank}", credentials=Credentials()) as client:
        model = Classifier(client, rank)
        shared.barrier.wait(_PATIENCE_SECONDS)
        for step in range(STEPS):
            with client.step():
                slow = rank == SLOW_RANK and step >= SLOW_FROM_STEP
                pictures, labels = model.load_batch(SLOW_BLUR_PASSES if slow else BLUR_PASSES)
                loss, gradient = model.loss_and_gradient(pictures, labels)
                with client.op("sync/all_reduce", op_type="AllReduce", kind="collective"):
                    gradients[rank] = gradient
                    shared.barrier.wait(_PATIENCE_SECONDS)
                    gradient = gradients.mean(axis=0)
                    shared.barrier.wait(_PATIENCE_SECONDS)
                model.update(gradient)
            if rank == 0:
                shared.losses[step] = loss
        if not client.flush():
            raise SystemExit(1)
