"""The PyTorch back end, and the plain torch reference of each op."""
