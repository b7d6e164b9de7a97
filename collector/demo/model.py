"""A two-layer classifier of noisy pictures, in numpy. It knows nothing of the collector."""

import time

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]

BATCH = 32
SIDE = 12
HIDDEN = 32
CLASSES = 10
PIXELS = SIDE * SIDE
PARAMETERS = (PIXELS + CLASSES) * HIDDEN

_NOISE = 2.0
_DEVICE_SECONDS = 0.04
_LEARNING_RATE = 0.05


class Classifier:
    """All ranks start from the same weights, and draw different pictures of the same classes."""

    def __init__(self, rank: int) -> None:
        shared = np.random.default_rng(0)
        self._random = np.random.default_rng(rank + 1)
        self._prototypes = shared.standard_normal((CLASSES, SIDE, SIDE), np.float32)
        self._parameters = shared.standard_normal(PARAMETERS, np.float32) * np.float32(0.02)
        self._hidden = self._parameters[: PIXELS * HIDDEN].reshape(PIXELS, HIDDEN)
        self._head = self._parameters[PIXELS * HIDDEN :].reshape(HIDDEN, CLASSES)

    def load_batch(self, fetch_seconds: float) -> tuple[Array, NDArray[np.int64]]:
        fetch(fetch_seconds)
        labels = self._random.integers(CLASSES, size=BATCH)
        noise = self._random.standard_normal((BATCH, SIDE, SIDE), np.float32)
        pictures = self._prototypes[labels] + _NOISE * noise
        return pictures.reshape(BATCH, PIXELS), labels

    def loss_and_gradient(self, pictures: Array, labels: NDArray[np.int64]) -> tuple[float, Array]:
        time.sleep(_DEVICE_SECONDS)  # stands for an accelerator, so that four ranks fit on any machine
        hidden = np.maximum(pictures @ self._hidden, 0)
        logits = hidden @ self._head
        chances = np.exp(logits - logits.max(axis=1, keepdims=True))
        chances /= chances.sum(axis=1, keepdims=True)
        rows = np.arange(BATCH)
        loss = float(-np.log(chances[rows, labels] + 1e-9).mean())

        chances[rows, labels] -= 1
        head_errors = chances / BATCH
        hidden_errors = (head_errors @ self._head.T) * (hidden > 0)
        head_gradient = hidden.T @ head_errors
        hidden_gradient = pictures.T @ hidden_errors
        return loss, np.concatenate([hidden_gradient.ravel(), head_gradient.ravel()])

    def update(self, gradient: Array) -> None:
        self._parameters -= _LEARNING_RATE * gradient


def fetch(seconds: float) -> None:
    """Stands for reading a batch from storage."""
    time.sleep(seconds)
