"""API formats: from request bodies to requests, and from results to response bodies. No HTTP."""
