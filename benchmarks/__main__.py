"""Times the CPU kernels and prints Markdown tables.

Every result is checked before it is timed. Contenders take turns, and the least time of each
counts. A convolution runs in the better of its two layouts.
"""

import argparse
import importlib.util
import os
import sys
from pathlib import Path

from benchmarks.machine import force_avx2, keep_freed_memory

# These must be set before the libraries are imported.
os.environ["JAX_PLATFORMS"] = "cpu"
if "--avx2" in sys.argv:
    force_avx2()

from benchmarks import suites
from benchmarks.session import Session
from jax_devops.cli import pattern
from jax_devops.cli.contenders import WrongResult

PEERS = ("xla", "torch", "onnx", "openvino")
CHART = Path("build/benchmarks.svg")


def main() -> int | str:
    listing = "\n".join(f"  {name:20}{suite.__doc__}" for name, suite in suites.SUITES.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=f"suites:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("suite", nargs="*", help="default: all")
    add("--only", type=pattern, metavar="PATTERN", help="only rows whose name matches")
    add(
        "--against", nargs="*", choices=PEERS, default=PEERS, help="default: all that are installed"
    )
    add("--seconds", type=float, default=Session.seconds, help="for each contender and row")
    add("--seed", type=int, default=Session.seed, help="of the random shapes")
    add("--frozen", action="store_true", help="race gemm and conv with weights from jd.freeze")
    add("--avx2", action="store_true", help="keep us and the peers from using AVX-512")
    add("--chart", type=Path, metavar="FILE", help=f"default: {CHART}, when all suites run")
    options = parser.parse_args()
    if unknown := set(options.suite) - set(suites.SUITES):
        parser.error(f"no suite {min(unknown)!r}; choose from {', '.join(suites.SUITES)}")
    chart = options.chart or (None if options.suite or options.only else CHART)
    if chart and not importlib.util.find_spec("matplotlib"):
        print("There will be no chart: it needs matplotlib.", file=sys.stderr)
        chart = None
    keep_freed_memory()
    only = options.only.pattern if options.only else ""
    session = Session(only, options.against, options.seconds, options.seed, options.frozen)
    try:
        found = suites.run(options.suite or list(suites.SUITES), session, chart)
    except WrongResult as error:
        return f"benchmarks: {error}"
    return 0 if found else f"benchmarks: no row matches {only!r}"


sys.exit(main())
