import threading

import pytest


@pytest.fixture
def ranks_as_threads(monkeypatch):
    """Runs tensor-parallel workers as threads. Call it with the model that they are to hold."""
    import torch.distributed as dist

    from unpad.backends.torch import worker
    from unpad.backends.torch.communicator import Communicator
    from unpad.backends.torch.device import Device
    from unpad.backends.torch.rank import Rank
    from unpad.backends.torch.worker_group import WorkerGroup

    threads = []

    def use(model):
        def serve(store, rank, config):
            device = Device(None, 1)
            comm = Communicator(
                store, rank, config.tensor_parallel, device, print, one_machine=True
            )
            worker.serve(Rank(model.for_inference(), config, rank, on_gpu=False), device, comm)

        def start(workers, rank_0, source, gpu):
            store = dist.HashStore()
            for rank in range(1, rank_0.config.tensor_parallel):
                threads.append(threading.Thread(target=serve, args=(store, rank, rank_0.config)))
                threads[-1].start()
            return store

        monkeypatch.setattr(WorkerGroup, "start", start)

    yield use
    for thread in threads:
        thread.join(20)
        assert not thread.is_alive()
