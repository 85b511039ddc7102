"""The ranks after the first: they load their share and follow rank 0's orders."""

import json
import os
import sys
import threading
from typing import Any

import torch
import torch.distributed as dist

from unpad.backends.torch.communicator import (
    Command,
    Communicator,
    RankNotReadyError,
    unflatten_step,
)
from unpad.backends.torch.device import Device
from unpad.backends.torch.rank import Rank, TorchConfig
from unpad.checkpoint import open_checkpoint
from unpad.errors import UnpadError
from unpad.models import load_model
from unpad.ragged import Replay


def serve(rank: Rank, options: TorchConfig, device: Device, link: Communicator) -> bool:
    """Until rank 0 closes. False if this rank failed, which rank 0 has then been told."""
    failure = ""
    try:
        _follow(rank, options, device, link)
    except RankNotReadyError:
        pass
    except Exception as error:
        failure = str(error) if isinstance(error, UnpadError) else repr(error)
    link.sign_off(failure)
    if not failure:
        link.close()
    return not failure


def _follow(rank: Rank, options: TorchConfig, device: Device, link: Communicator) -> None:
    order, (pages, sizes) = link.hear()
    try:
        runner = rank.load(pages.tolist(), int(sizes[0]), int(sizes[1]), device, link)
    except Exception:
        link.meet(ready=False)
        raise
    link.meet()
    with device.active():
        if options.warm_up:
            runner.static.warm_up()
        while order is not Command.CLOSE:
            order, arrays = link.hear()
            if order is Command.UNBUCKETED:
                runner.static.set_unbucketed(bool(arrays[0][0]))
            elif order is Command.REPLAY:
                runner.replay([Replay(*array.tolist()) for array in arrays])
            elif order is Command.MTP_STEP:
                runner.launch_mtp(*unflatten_step(arrays), None)
            elif order is not Command.CLOSE:
                batch, state = unflatten_step(arrays)
                fed = None
                if order is Command.FED_STEP:
                    fed = torch.empty(len(batch.tokens), dtype=torch.int64, device=device.place)
                runner.launch(batch, state, None, fed)
    device.finish()


def leave(*_: Any) -> None:
    """Rank 0 is gone. This rank may be waiting inside a library, so only this ends it."""
    os._exit(1)


def main() -> None:
    """Started by rank 0, which writes one line to its input and keeps that open while it lives."""
    job = json.loads(sys.stdin.readline())
    threading.Thread(target=lambda: leave(os.read(0, 1)), daemon=True).start()
    options, number = TorchConfig(**job["options"]), job["rank"]
    checkpoint = open_checkpoint(job["source"], weights=not options.random_weights)
    model = load_model(
        checkpoint,
        random_weights=options.random_weights,
        context=options.context,
        mtp="required" if options.mtp else "skip",
    )
    device = Device(None if options.gpu is None else options.gpu + number, options.threads)
    store = dist.FileStore(job["store"], -1)
    store.set(f"ready/{number}", "")
    link = Communicator(store, number, options.ranks, device, leave, one_machine=True)
    os._exit(0 if serve(Rank(model, options, number), options, device, link) else 1)


if __name__ == "__main__":
    main()
