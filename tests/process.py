"""Runs Python in a process of its own."""

import os
import subprocess
import sys

from tests.native import ROOT


def python(*arguments, status=0, **environment):
    """The finished process, which must have exited with `status`."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=1200,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done
