"""`unpad train`: packed training over the graph that inference runs. `run.train` is the way in."""
