"""`python -m forerec`, which torchrun can start."""

import sys

from forerec.cli import main

sys.exit(main())
