"""Users' audio, as a model takes it."""
