"""The PyTorch back end. The ops' plain torch references are in nn/."""
