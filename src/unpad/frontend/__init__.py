"""Loads a model, and turns callers' prompts and options into requests to its engine."""
