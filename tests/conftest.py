import os

# Without a GPU, Triton's kernels run in its interpreter. It reads this once, when it is imported.
hidden = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
if hidden or not any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg"))):
    os.environ.setdefault("TRITON_INTERPRET", "1")
