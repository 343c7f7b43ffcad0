"""Lets the tests and the checks find the programs that scripts/install_test_tools.sh has unpacked."""

import os
from pathlib import Path

os.environ["PATH"] = f"{Path(__file__).with_name('.tools') / 'bin'}{os.pathsep}{os.environ['PATH']}"
