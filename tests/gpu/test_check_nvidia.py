"""benchmarks/check_nvidia.sh, with stand-ins for Python and the sanitizer."""

import os
import subprocess

import pytest

from tests.native import ROOT

PYTHON = """#!/bin/sh
echo "python $*" | tee -a "$CALLS"
case "python $*" in *$FAILS*) exit 1 ;; *$HANGS*) exec sleep 60 ;; esac
"""
SANITIZER = """#!/bin/sh
echo "sanitizer $*" | tee -a "$CALLS"
case "sanitizer $*" in *$FAILS*) exit 3 ;; esac
"""


@pytest.fixture
def run(tmp_path):
    for name, text in {"python3": PYTHON, "compute-sanitizer": SANITIZER, "a.whl": ""}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)

    def run(wheel="a.whl", **variables):
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CALLS": str(tmp_path / "calls")}
        env |= {
            "FAILS": "nothing at all",
            "HANGS": "nothing at all",
            "STAGGER_SECONDS": "0",
            **variables,
        }
        command = [ROOT / "benchmarks" / "check_nvidia.sh", wheel, "logs"]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    return run


def test_every_step_runs_and_the_benchmark_runs_last(run, tmp_path):
    done = run()
    assert done.returncode == 0, done.stdout + done.stderr
    calls = (tmp_path / "calls").read_text().splitlines()
    assert "--no-index" in calls[0]
    assert calls[-1] == "python -m jax_devops bench --backend cuda"
    for log in ("check", "memcheck", "racecheck", "bench"):
        assert " cuda" in (tmp_path / "logs" / f"{log}.log").read_text()


@pytest.mark.parametrize(
    ("variables", "line"),
    [
        ({"FAILS": "--tool racecheck"}, "racecheck-cases0: FAILED with status 3"),
        ({"FAILS": "jax_devops bench"}, "bench: FAILED with status 1"),
        ({"HANGS": "jax_devops bench", "STEP_SECONDS": "1"}, "bench: FAILED, stopped after 1 s"),
    ],
)
def test_a_step_that_fails_fails_the_script(run, variables, line):
    done = run(**variables)
    assert done.returncode == 1
    assert line in done.stdout


@pytest.mark.parametrize(
    ("printed", "status"),
    [("", 0), ("echo timeout: the monitored command dumped core;", 0), ("echo relu;", 1)],
)
def test_only_a_crash_of_the_sanitizer_at_its_start_is_tried_again(run, tmp_path, printed, status):
    (tmp_path / "compute-sanitizer").write_text(
        '#!/bin/sh\necho "========= COMPUTE-SANITIZER"\n'
        f'if mkdir "$CALLS.once" 2> /dev/null; then {printed} exit 139; fi\n'
    )
    assert run().returncode == status


def test_what_is_missing_is_named(run):
    assert "usage" in run("absent.whl").stderr
    assert "absent is not on the PATH" in run(COMPUTE_SANITIZER="absent").stderr
