"""The demo's job: data-parallel training in four processes, one of which gets its data slowly from some step on."""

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
from collector.demo.model import BATCH, PARAMETERS, Classifier

RUN = "demo"
WORKERS = 4
STEPS = 120
SLOW_RANK = 2
SLOW_FROM_STEP = 70
SLOW_FETCH_SECONDS = 0.1

_PATIENCE_SECONDS = 180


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
        gradients=context.RawArray("f", WORKERS * PARAMETERS),
        losses=context.RawArray("d", STEPS),
        barrier=context.Barrier(WORKERS),
    )
    workers = [
        context.Process(target=_work, args=(server, rank, shared), name=f"rank-{rank}") for rank in range(WORKERS)
    ]
    try:
        for worker in workers:
            worker.start()
        running = workers
        while running:
            wait([worker.sentinel for worker in running], timeout=0.2)
            running = [worker for worker in workers if worker.is_alive()]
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
        model = Classifier(rank)
        shared.barrier.wait(_PATIENCE_SECONDS)
        for step in range(STEPS):
            is_slow = rank == SLOW_RANK and step >= SLOW_FROM_STEP
            with client.step():
                with client.phase("input"):
                    pictures, labels = model.load_batch(SLOW_FETCH_SECONDS if is_slow else 0)
                loss, gradient = model.loss_and_gradient(pictures, labels)
                with client.phase("wait"):
                    gradients[rank] = gradient
                    shared.barrier.wait(_PATIENCE_SECONDS)
                    gradient = gradients.mean(axis=0)
                    shared.barrier.wait(_PATIENCE_SECONDS)
                model.update(gradient)
                client.count("pictures", BATCH)
            if rank == 0:
                shared.losses[step] = loss
        if not client.flush():
            raise SystemExit(1)
