import sys

from jax_devops.cli import main

sys.exit(main())
