"""HTTP for the endpoints in protocols/: routes, authentication, limits, streams and metrics."""
