import os
import subprocess
import sys

import pytest


@pytest.fixture
def python(tmp_path):
    def run(*arguments):
        environment = os.environ | {"OMP_NUM_THREADS": "1", "INPLACE_CHECK_DEBUG": "1", "GLOO_SOCKET_IFNAME": "lo"}
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=180)

    return run


@pytest.fixture
def command(python):
    return lambda *arguments: python("-m", "inplace_check", *arguments)
