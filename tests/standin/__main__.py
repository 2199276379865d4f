"""`python tests/standin COMMAND...` runs a command on the stand-in."""

import os
import runpy
import subprocess
import sys
import tempfile

with tempfile.TemporaryDirectory() as folder:
    variables = runpy.run_path(f"{sys.path[0]}/__init__.py")["build"](folder)
    sys.exit(subprocess.run(sys.argv[1:], env=os.environ | variables).returncode)
