"""How a request turns logits into tokens: one policy to a file."""
