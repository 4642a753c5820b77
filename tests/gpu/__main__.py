"""Runs the kernels' cases without pytest, as a sanitizer wants them."""

import argparse
import sys

import jax

from tests.gpu.case import all_cases, check, run

parser = argparse.ArgumentParser("python -m tests.gpu", description=__doc__)
parser.add_argument("backend", choices=("hip", "cuda"))
parser.add_argument("shard", type=int, nargs="?", default=0, help="the first case to run")
parser.add_argument("shards", type=int, nargs="?", default=1, help="the step between cases")
parser.add_argument("--unchecked", action="store_true", help="do not compare the results")
options = parser.parse_args()

cases, failures = all_cases()[options.shard :: options.shards], 0
for case in cases:
    print(case.label, flush=True)
    try:
        (run if options.unchecked else check)(case, options.backend)
    except (AssertionError, jax.errors.JaxRuntimeError) as error:
        failures += 1
        print(f"{case.label}: {error}")
print(f"{len(cases) - failures} of {len(cases)} cases passed")
sys.exit(1 if failures or not cases else 0)
