"""The network and its optimiser, on one process or spread over several."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from unpad.errors import CheckpointError, MemoryBudgetError, NumericalError
from unpad.graph import Graph, Weight, mtp, ops
from unpad.machine import free_memory
from unpad.models import Model
from unpad.training.batches import Batch, share_out
from unpad.training.config import TrainConfig
from unpad.training.corpus import Corpus
from unpad.training.distributed import DistributedEnv
from unpad.training.init import generator_for, initial_weights
from unpad.training.network import Lora, Network, adapter_names

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Trainer:
    """Every process must make the same calls in the same order."""

    def __init__(self, model: Model, options: TrainConfig, cluster: DistributedEnv) -> None:
        self._options, self._cluster = options, cluster
        graph = mtp.for_training(model.graphs)
        self._weights = graph.find(Weight)
        # What each of the network's losses is called, and how much it counts.
        self._shares = {"loss": 1.0} | (
            {"mtp_loss": options.mtp_weight or 0.0} if "mtp" in model.graphs else {}
        )
        self._sharded = cluster.size > 1 and options.parallel == "fsdp"
        self.dtype = _compute_dtype(options.dtype, cluster.device)
        rank, new = options.lora_rank, frozenset(self._weights).difference(model.weights)
        self._lora = Lora(rank, options.lora_alpha or 2 * rank, options.seed, new) if rank else None

        self._check_memory()
        load = self._loader(model, graph)
        self._network = Network(graph, load, lora=self._lora, recompute=options.recompute)
        self._forward = self._spread(self._network)
        self._parameters = dict(self._network.named_parameters())
        self.trained = {name: p for name, p in self._parameters.items() if p.requires_grad}

        # Decay would pull the scans' decay rates, like norms and biases, away from their meaning.
        rates = {n.op.a_log.name for n in model.graph.nodes if isinstance(n.op, ops.SelectiveScan)}
        decayed = {name for name, p in self.trained.items() if p.dim() > 1} - rates
        groups = [
            {"params": [p for name, p in self.trained.items() if (name in decayed) == decays]}
            | {"weight_decay": options.weight_decay * decays}
            for decays in (True, False)
        ]
        self._optimiser = torch.optim.AdamW([g for g in groups if g["params"]], fused=True)

    def find_gradients(
        self, corpus: Corpus, indices: list[int], step: int
    ) -> tuple[dict[str, float], float]:
        """The mean losses over all processes' targets, and the gradient's norm before clipping."""
        cluster = self._cluster
        targets = int(corpus.targets[indices].sum())
        passes = self._passes(corpus, indices)
        shares = torch.tensor(list(self._shares.values()), device=cluster.device)
        total = torch.zeros_like(shares)
        self._network.train()
        for number, part in enumerate(passes, 1):
            # Dropout depends on the step alone, so resuming needs no generator's state.
            name = f"dropout {step} {cluster.rank} {number}"
            torch.manual_seed(generator_for(self._options.seed, name).initial_seed())
            with self._reducing(number == len(passes)):
                with self._autocast():
                    loss = self._forward(Batch.of(corpus, part, cluster.device))
                # The processes' gradients are averaged, but their targets are to count alike.
                ((loss * shares).sum() * (cluster.size / targets)).backward()
            total += loss.detach()
        gradients = [p.grad for p in self.trained.values() if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients)
        if limit := self._options.max_grad_norm:
            torch.nn.utils.clip_grads_with_norm_(self.trained.values(), limit, norm)
        return self._means(total, targets), self._whole(norm).item()

    def update(self, learning_rate: float) -> None:
        for group in self._optimiser.param_groups:
            group["lr"] = learning_rate
        self._optimiser.step()
        self._optimiser.zero_grad()

    def evaluate(self, corpus: Corpus, indices: Iterable[int]) -> dict[str, float]:
        indices = list(indices)
        total = torch.zeros(len(self._shares), dtype=torch.float64)
        self._network.eval()
        with torch.no_grad(), self._autocast():
            for part in self._passes(corpus, indices):
                total += self._network(Batch.of(corpus, part, self._cluster.device)).cpu()
        return self._means(total, int(corpus.targets[indices].sum()))

    def merged_weights(self) -> dict[str, Tensor]:
        """In float32 under transformers' names, for the first process; the others get nothing."""
        found = {}
        for weight in self._weights:
            tensor = self._whole(self._parameters[weight.name]).float()
            names = adapter_names(weight.name)
            if self._lora and names[0] in self._parameters:
                down, up = (self._whole(self._parameters[name]) for name in names)
                change = self._lora.scale * (up @ down)
                tensor = tensor + (change.T if weight.transposed else change)
            if not tensor.isfinite().all():
                raise NumericalError(f"{weight.name} is no longer finite")
            if self._cluster.rank == 0:
                found[weight.name] = tensor.cpu().contiguous()
        return found

    def state(self) -> dict[str, Tensor]:
        """What resuming needs besides the merged weights, for the first process."""
        found = {}
        for name, parameter in self.trained.items():
            tensors = {f"{name}.{key}": self._optimiser.state[parameter][key] for key in _MOMENTS}
            for key, tensor in (tensors | ({name: parameter} if self._lora else {})).items():
                whole = self._whole(tensor)
                if self._cluster.rank == 0:
                    found[key] = whole.cpu()
        return found

    def restore(self, read: Callable[[str], Tensor], step: int) -> None:
        def read_like(name: str, parameter: Tensor) -> Tensor:
            tensor = read(name)
            if (tensor.shape, tensor.dtype) != (parameter.shape, parameter.dtype):
                raise CheckpointError(f"the saved {name} does not have this model's shape and type")
            return self._placed_like(tensor, parameter)

        with torch.no_grad():
            for name, parameter in self.trained.items():
                parameter.copy_(read_like(name, parameter))
                state = {key: read_like(f"{name}.{key}", parameter) for key in _MOMENTS}
                state["step"] = torch.tensor(float(step), device=self._cluster.device)
                self._optimiser.state[parameter] = state

    def _means(self, total: Tensor, targets: int) -> dict[str, float]:
        sums = self._cluster.sum(total.tolist())
        return {name: value / targets for name, value in zip(self._shares, sums, strict=True)}

    def _check_memory(self) -> None:
        """The kernel kills a process that outgrows memory without a word, so refuse up front."""
        count = sum(torch.Size(weight.shape).numel() for weight in self._weights)
        with_state = self._cluster.device.type == "cpu" and not self._lora
        # Weights, and with them gradients and two moments.
        each = max(4, 16 // (self._cluster.size if self._sharded else 1)) if with_state else 4
        needed, free = count * each * self._cluster.neighbours, free_memory()
        if self._cluster.sum([needed > free])[0]:
            raise MemoryBudgetError(
                f"training {count:,} parameters needs at least {needed / 2**30:.1f} GiB of memory, "
                f"and {free / 2**30:.1f} GiB are free" + ("; try --lora-rank" if with_state else "")
            )

    def _loader(self, model: Model, graph: Graph) -> Callable[[Weight], Tensor]:
        if self._options.from_scratch:
            return initial_weights(graph, model.config, self._options.seed)
        # A frozen matrix that is stored and multiplied in bfloat16 gains nothing from float32.
        narrow = self._lora and self.dtype == torch.bfloat16 and not self._sharded

        def load(weight: Weight) -> Tensor:
            if (source := model.weights.get(weight)) is None:
                return initial_weights(graph, model.config, self._options.seed)(weight)
            keep = narrow and source.dtype == "bf16" and weight.is_matrix
            dtype = torch.bfloat16 if keep else torch.float32
            return torch.tensor(source.to_float32(), dtype=dtype).contiguous()

        return load

    def _spread(self, network: Network) -> nn.Module:
        cluster = self._cluster
        if self._sharded:
            from torch.distributed.device_mesh import init_device_mesh
            from torch.distributed.fsdp import fully_shard

            mesh = init_device_mesh(cluster.device.type, (cluster.size,))
            for module in (*network.blocks(), network):  # the root keeps tied weights together
                fully_shard(module, mesh=mesh, reshard_after_forward=True)
            return network
        network.to(cluster.device)
        if cluster.size == 1:
            return network
        return nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=True)

    def _passes(self, corpus: Corpus, indices: list[int]) -> list[list[int]]:
        limit = self._options.micro_batch_tokens or self._options.batch_tokens
        return share_out(corpus.lengths, indices, self._cluster.size, limit)[self._cluster.rank]

    def _reducing(self, last: bool) -> AbstractContextManager[Any]:
        """DDP exchanges gradients once a step. FSDP2 does in each pass, to keep them sharded."""
        if isinstance(self._forward, nn.parallel.DistributedDataParallel) and not last:
            return self._forward.no_sync()
        return nullcontext()

    def _autocast(self) -> AbstractContextManager[Any]:
        enabled = self.dtype == torch.bfloat16
        return torch.autocast(self._cluster.device.type, torch.bfloat16, enabled=enabled)

    def _whole(self, tensor: Any) -> Tensor:
        whole: Tensor = tensor.detach().full_tensor() if self._sharded else tensor.detach()
        return whole

    def _placed_like(self, tensor: Tensor, like: Any) -> Tensor:
        tensor = tensor.to(self._cluster.device, copy=True)
        if not self._sharded:
            return tensor
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)


def _compute_dtype(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        name = "bfloat16" if native else "float32"
    return torch.bfloat16 if name == "bfloat16" else torch.float32
