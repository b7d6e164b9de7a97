"""The code of the last release, taken from the repository's history, for tests and benchmarks that run it."""

import io
import subprocess
import tarfile

from tests.daemons import ROOT

COMMIT = "7789eb32b37bd821aaff4b8fcf7c9383eef1e6fa"


def unpack_released(folder):
    """Returns False if this checkout lacks the commit. A Python that is started in `folder` imports that code."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", COMMIT, "collector"], capture_output=True)
    if archive.returncode:
        return False
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return True
