"""`python -m launcher`, which is also what torchrun and accelerate start."""

import os
import sys

if __name__ == "__main__":
    if sys.path[0] == os.getcwd():  # noqa: PTH109 (pathlib itself could be shadowed)
        del sys.path[0]  # a user's own tokenizers.py or random.py must not stand in for a library

    from launcher.dispatch import LINK_ADDRESS

    if LINK_ADDRESS in os.environ:
        from launcher.pipeline.worker import work_for_our_launcher

        work_for_our_launcher()

    from launcher.cli import main

    main()
