"""The vitals that JAX offers beyond the client's own: compiling, and the devices' memory."""

import ctypes
import threading
import uuid
import weakref
from contextlib import suppress
from typing import Any

import jax

from collector.client.worker import Client

_COMPILE_EVENTS = "/jax/core/compile/"
_BACKEND_COMPILE = "/jax/core/compile/backend_compile_duration"
_MAX_REMEMBERED = 10_000
_MEMORY_VITALS = {
    "bytes_in_use": "device_allocated_bytes",
    "peak_bytes_in_use": "device_peak_bytes",
    "pool_bytes": "device_reserved_bytes",
    "bytes_limit": "device_limit_bytes",
}

_watched: "weakref.WeakSet[Client]" = weakref.WeakSet()


def watch_jax(client: Client) -> None:
    """A second call for one client changes nothing."""
    if client in _watched or not client.layers.vitals:
        return
    _watched.add(client)
    client.monitor.add_gauge(_Devices(client).read)
    if hasattr(jax.monitoring, "register_event_time_span_listener"):
        client.meter.watch("compile")
        client.meter.count("recompiles", 0)
        jax.monitoring.register_event_time_span_listener(_Compiles(client).note)


class _Compiles:
    """JAX tells of each tracing, lowering and compilation when it has ended."""

    def __init__(self, client: Client) -> None:
        self._meter = client.meter
        self._counted: list[tuple[float, float]] = []  # start and duration, in seconds
        self._compiled: set[object] = set()

    def note(self, event: str, start_time: float, end_time: float, **details: object) -> None:
        meter = self._meter
        if not event.startswith(_COMPILE_EVENTS) or meter.steps_thread is not threading.current_thread():
            return
        seconds = end_time - start_time
        inner_seconds = 0.0  # tracing a function includes that of the functions which it calls
        while self._counted and self._counted[-1][0] >= start_time:
            inner_seconds += self._counted.pop()[1]
        self._counted.append((start_time, seconds))
        del self._counted[:-_MAX_REMEMBERED]
        meter.move(int((seconds - inner_seconds) * 1e9), meter.phases.current or None, "compile")

        name = details.get("fun_name")
        if event == _BACKEND_COMPILE and name in self._compiled:
            meter.count("recompiles", 1)
        elif event == _BACKEND_COMPILE and name and len(self._compiled) < _MAX_REMEMBERED:
            self._compiled.add(name)


class _Devices:
    def __init__(self, client: Client) -> None:
        self._meter = client.meter
        self._monitor = client.monitor
        self._devices: list[Any] | None = None

    def read(self) -> dict[str, int]:
        """Those of the fullest device."""
        if self._meter.last_end is None:
            return {}  # asking for the devices would start JAX's backend, which the job may have yet to set up
        if self._devices is None:
            self._devices = jax.local_devices()
            gpus = [device.local_hardware_id for device in self._devices if device.platform == "gpu"]
            self._monitor.watch_devices(_cuda_uuids(gpus))
        readings = [device.memory_stats() or {} for device in self._devices]
        fullest = max(readings, key=lambda reading: reading.get("bytes_in_use", 0))
        return {vital: fullest[key] for key, vital in _MEMORY_VITALS.items() if key in fullest}


def _cuda_uuids(ordinals: list[int]) -> list[str]:
    """JAX does not tell them, so they come from the driver that it has loaded. Empty for another maker's GPUs."""
    uuids = []
    with suppress(OSError, AttributeError):
        for ordinal in ordinals:
            driver = ctypes.CDLL("libcuda.so.1")
            device = ctypes.c_int()
            found = ctypes.create_string_buffer(16)
            if driver.cuDeviceGet(ctypes.byref(device), ordinal) == 0 and driver.cuDeviceGetUuid(found, device) == 0:
                uuids.append(f"GPU-{uuid.UUID(bytes=found.raw)}")
    return uuids
