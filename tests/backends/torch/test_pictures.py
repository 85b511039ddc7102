from contextlib import closing

from tests.backends.test_image_rows import MODEL, Prompt, check_prefill_and_decode
from unpad.backends.torch.backend import TorchBackend
from unpad.config import EngineConfig


def test_triton_attention_sees_within_pictures(triton_device):
    config = EngineConfig(dtype="float32", kv_dtype="float32", threads=1, memory=1 << 32)
    with closing(TorchBackend(MODEL, config, "", triton_device.get("gpu"))) as backend:
        check_prefill_and_decode(backend, [Prompt(80, (3, 20), (20, 70)), Prompt(5, (1, 4))])
