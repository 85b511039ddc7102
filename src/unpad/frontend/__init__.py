"""From a caller's arguments to requests, and from their ends back to the caller."""
