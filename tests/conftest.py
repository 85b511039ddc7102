import os
import signal

# Without a GPU, Triton's kernels run in its interpreter. It reads this once, when it is imported.
hidden = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
if hidden or not any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg"))):
    os.environ.setdefault("TRITON_INTERPRET", "1")

# A shell starts background jobs with Ctrl-C ignored, and the tests of Ctrl-C would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
