"""Starting workers through torchrun, accelerate or Slurm, and stopping them."""

import sys

PYTHON = [sys.executable, "-P"]  # -P keeps the working directory off the module path
LINK_ADDRESS = "LAUNCH_SOCKET"  # set for workers: the socket on which their launcher listens
