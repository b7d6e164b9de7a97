"""NATS servers on loopback, as child processes."""

import os
import shutil
import socket
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from collector.model.errors import InputError


class NatsServer:
    """`start` after `stop` brings it back with its data. `config` is added to its configuration file."""

    def __init__(self, folder: Path, name: str, port: int, config: str, jetstream: str = "") -> None:
        self.name, self.url = name, f"nats://127.0.0.1:{port}"
        self._config, self._log = folder / f"{name}.conf", folder / f"{name}.log"
        storage = f'jetstream {{\nstore_dir: "{folder / name}"\n{jetstream}\n}}'
        self._config.write_text(f'server_name: {name}\nlisten: "127.0.0.1:{port}"\n{storage}\n{config}')
        self.start()

    def start(self) -> None:
        """Does not wait: collectors do."""
        program = shutil.which("nats-server", path=os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"]))
        if not program:
            raise InputError("nats-server is not installed; on Debian and Ubuntu: apt-get install nats-server")
        with self._log.open("ab") as log:
            # In a session of its own, so that Ctrl-C leaves it up until the collectors have said goodbye.
            self.process = subprocess.Popen([program, "-c", self._config], stderr=log, start_new_session=True)

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(30)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


@contextmanager
def running_nats(folder: Path, count: int, config: str = "", jetstream: str = "") -> Iterator[list[NatsServer]]:
    """One server, or a cluster, on free ports. `jetstream` is added to that block of their configuration."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        bound = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2 * count)]
        ports = [one.getsockname()[1] for one in bound]
    routes = ", ".join(f'"nats://127.0.0.1:{port}"' for port in ports[count:])
    with ExitStack() as stack:
        servers = []
        for number in range(count):
            cluster = f'cluster {{ name: local, listen: "127.0.0.1:{ports[count + number]}", routes: [{routes}] }}\n'
            own_config = config + "\n" + cluster * (count > 1)
            servers.append(NatsServer(folder, f"nats-{number}", ports[number], own_config, jetstream))
            stack.callback(servers[-1].stop)
        yield servers
