import os

import pytest

from tests.daemons import Daemon


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("pytorch"), "--snapshot-interval", 0) as started:
        yield started


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cases")


@pytest.fixture(scope="session")
def python(outside):
    """`make test-torch-versions` and `make test-gpu` name another environment."""
    return os.environ.get("TORCH_PYTHON") or outside("torch")
