import gc
import os
import random
import signal
import sys
from types import SimpleNamespace

import pytest

# Without a GPU, Triton's kernels run in its interpreter. It reads this once, when it is imported.
hidden = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
if hidden or not any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg"))):
    os.environ.setdefault("TRITON_INTERPRET", "1")

# Tests run side by side, here and in child processes. Idle threads must not spin on their cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# A shell starts background jobs with Ctrl-C ignored, and the tests of Ctrl-C would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Each takes a minute or so. Started last, one would leave the other workers idle.
LONGEST = ("test_kernels.py", "test_ray.py")


@pytest.fixture
def interruptible():
    """For tests that send Ctrl-C to this process: a collection's callbacks would swallow it."""
    gc.disable()
    yield
    gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Seeds torch, and requests without a seed, so that a test draws the same in every run."""
    source = random.Random(item.nodeid)
    if processor := sys.modules.get("unpad.decoding.output_processor"):
        processor.os = SimpleNamespace(urandom=source.randbytes)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(source.getrandbits(32))


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in LONGEST)


def pytest_collection_finish():
    # PyTorch and transformers leave a million objects, which every full collection would visit.
    gc.freeze()
