"""Users' audio and pictures, as a model takes them."""
