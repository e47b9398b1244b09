import os
import tempfile

from launcher.imports import exit_quickly_and_quietly, keep_imports_offline, limit_hub_timeouts

keep_imports_offline()
limit_hub_timeouts()
exit_quickly_and_quietly()

# Tests run side by side, and their models are too small for threads to help.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Only the GPU tests use a GPU, and they are run with LAUNCH_TEST_GPU=1.
if not os.environ.get("LAUNCH_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["TRITON_INTERPRET"] = "1"  # so that a CPU runs the kernels written for a GPU
# Removed at exit, so that tests leave nothing in the user's cache.
CACHE = tempfile.TemporaryDirectory()
os.environ["LAUNCH_CACHE"] = CACHE.name
