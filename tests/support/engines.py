"""Reaches into an LLM's engine."""

from unpad.frontend.tasks import Generate


def engine_of(llm):
    return llm._client._engine


def request_for(llm, prompt, adapter=None, **options):
    client = llm._client.using(adapter)
    return client.prepare(prompt, Generate.of(client, options))


def before_each_step(backend, callback):
    """Calls back with each batch, on the engine's thread. Replaces any earlier callback."""

    def launch(graph, batch, *rest, **how):
        callback(batch)
        return type(backend).launch(backend, graph, batch, *rest, **how)

    backend.launch = launch


def run_step(backend, batch, state, params):
    return backend.launch("main", batch, state, params)().samples
