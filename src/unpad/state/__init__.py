"""Who holds which page and slot. Only integers live here; back ends hold the tensors."""

from unpad.state.prefixes import PrefixCache, common_length, key_of
from unpad.state.store import SequenceState, StateStore

__all__ = ["PrefixCache", "SequenceState", "StateStore", "common_length", "key_of"]
