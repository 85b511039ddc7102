import platform
import re
from pathlib import Path

import pytest

from unpad import _native

AVX2 = {"avx2", "fma", "f16c"}
AVX512 = AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
# Best first, by the names that Linux gives the features.
NEEDS = {
    "avx512_bf16": AVX512 | {"avx512_vnni", "avx512_bf16", "sse4a"},  # only AMD has the last
    "avx512_vnni": AVX512 | {"avx512_vnni"},
    "avx512": AVX512,
    "avx_vnni": AVX2 | {"avx_vnni"},
    "avx2": AVX2,
    "neon_bf16": {"asimd", "asimddp", "i8mm", "bf16"},
    "neon_i8mm": {"asimd", "asimddp", "i8mm"},
    "neon_dot": {"asimd", "asimddp"},
    "neon": {"asimd"},
    "portable": set(),
}


@pytest.mark.skipif(platform.system() != "Linux", reason="reads /proc/cpuinfo")
def test_the_usable_sets_are_those_whose_features_linux_lists():
    listed = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.M)
    features = set(listed[1].split() if listed else ())
    assert _native.instruction_sets() == [name for name in NEEDS if NEEDS[name] <= features]
