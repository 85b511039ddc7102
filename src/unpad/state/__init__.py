"""KV cache bookkeeping: who holds each page and slot. The tensors are the back ends'."""

from unpad.state.manager import KVCacheManager
from unpad.state.prefix_cache import PrefixKey
from unpad.state.store import SequenceState, StateStore

__all__ = ["KVCacheManager", "PrefixKey", "SequenceState", "StateStore"]
