"""The daemon's settings as they would be in a process that has other variables."""

import os
from unittest.mock import patch

from collector.server.settings import load_settings


def settings_from(flags, variables, config=None):
    with patch.dict(os.environ, variables, clear=True):
        return load_settings(flags, config)
