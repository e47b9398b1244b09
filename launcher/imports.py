"""Keeping other libraries' imports off the network."""

import logging
import os
import sys


def keep_imports_offline() -> None:
    """PEFT imports bitsandbytes, which fetches code from the Hub wherever it finds `kernels`."""
    sys.modules.setdefault("kernels", None)  # type: ignore[arg-type]  # the import then fails
    os.environ["USE_HUB_KERNELS"] = "0"  # transformers would miss the package
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
