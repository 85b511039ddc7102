"""The network and its optimiser, on one process or spread over several."""

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from unpad.errors import CheckpointError, MemoryBudgetError
from unpad.graph import Graph, Weight, mtp, ops
from unpad.machine import free_memory
from unpad.models import Model
from unpad.nn.arena import Arena
from unpad.nn.kernel_check import KernelCheck
from unpad.training import native
from unpad.training.batches import Batch, split_between_ranks
from unpad.training.config import TrainConfig
from unpad.training.corpus import Corpus
from unpad.training.distributed import DistributedEnv
from unpad.training.init import generator_for, initial_weights
from unpad.training.lora import Lora, adapter_names
from unpad.training.matmul import Adapter, FrozenMatrix
from unpad.training.network import Loader, Network
from unpad.training.objectives import CrossEntropy, Objective, Preference, without_dropout
from unpad.training.quantised import QuantisedWeights

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Trainer:
    """Every process must make the same calls in the same order.

    `legacy` keeps the arithmetic of earlier releases, so that their runs resume to the same bits.
    """

    def __init__(
        self, model: Model, config: TrainConfig, env: DistributedEnv, *, legacy: bool = False
    ) -> None:
        self._config, self._env, self._legacy = config, env, legacy
        self.arena = Arena()
        graph = mtp.for_training(model.graphs)
        self._weights = graph.find(Weight)
        self._objective: Objective
        if config.beta:
            self._objective, graph = Preference(config.beta), without_dropout(graph)
        else:
            has_mtp = "mtp" in model.graphs
            self._objective = CrossEntropy((config.mtp_weight or 0.0) if has_mtp else None)
        self._sharded = env.size > 1 and config.parallel == "fsdp"
        self.dtype = _compute_dtype(config.dtype, env.device)
        self.lora = Lora.of(model, config)
        self.quantised = QuantisedWeights(model, config, env.device, legacy=legacy)

        load = self._loader(model, graph)
        self._network = Network(
            graph, load, lora=self.lora, recompute=bool(config.recompute), legacy=legacy
        )
        self._forward = self._distribute(self._network)
        self._kernel_check = KernelCheck(env.device)
        self._parameters = dict(self._network.named_parameters())
        self.trained = {name: p for name, p in self._parameters.items() if p.requires_grad}

        # As for norms and biases, there is no weight decay on a scan's A_log.
        rates = {n.op.a_log.name for n in model.graph.nodes if isinstance(n.op, ops.SelectiveScan)}
        matrices = (name for name, p in self.trained.items() if p.dim() > 1)
        decayed = {name for name in matrices if not name.endswith("bias")} - rates
        groups = [
            {"params": [p for name, p in self.trained.items() if (name in decayed) == decays]}
            | {"weight_decay": config.weight_decay * decays}
            for decays in (True, False)
        ]
        self._optimiser = torch.optim.AdamW([g for g in groups if g["params"]], fused=True)

    def find_gradients(
        self, corpus: Corpus, indices: list[int], step: int
    ) -> tuple[dict[str, float], float]:
        """The mean losses over all processes, and the gradient's norm before clipping."""
        env, objective = self._env, self._objective
        count = objective.count(corpus, indices)
        micro_batches = self._micro_batches(corpus, indices)
        loss_weights = torch.tensor(list(objective.weights.values()), device=env.device)
        total = torch.zeros_like(loss_weights)
        self._network.train()
        for number, part in enumerate(micro_batches, 1):
            # Dropout depends on the step alone, so resuming needs no generator's state.
            name = f"dropout {step} {env.rank} {number}"
            torch.manual_seed(generator_for(self._config.seed, name).initial_seed())
            with self._gradient_sync(number == len(micro_batches)), self.arena.active():
                output = self._pass(self._forward, corpus, part)
                loss = objective.sums(output, corpus, part, indices)
                # Gradients are averaged over ranks, so scale them to weigh every target alike.
                ((loss * loss_weights).sum() * (env.size / count)).backward()
            total += loss.detach()
        return self._means(total, count), self._clip_gradients()

    def update(self, learning_rate: float) -> None:
        for group in self._optimiser.param_groups:
            group["lr"] = learning_rate
        self._optimiser.step()
        self._optimiser.zero_grad()

    def evaluate(self, corpus: Corpus, indices: Iterable[int]) -> dict[str, float]:
        indices, objective = list(indices), self._objective
        total = torch.zeros(len(objective.weights), dtype=torch.float64)
        for part, output in self._outputs(corpus, indices):
            total += objective.sums(output, corpus, part, indices)
        return self._means(total, objective.count(corpus, indices))

    def log_probabilities(self, corpus: Corpus, indices: list[int]) -> list[float]:
        """Of each answer of some pairs."""
        found = dict.fromkeys(indices, 0.0)
        for part, output in self._outputs(corpus, indices):
            found.update(zip(part, output[:-1].tolist(), strict=True))
        return self._env.sum(list(found.values()))

    def weights(self) -> dict[Weight, Tensor | FrozenMatrix]:
        """Without their adapters, for the first process; the others get no tensors."""
        found: dict[Weight, Tensor | FrozenMatrix] = {**self._network.frozen}
        for weight in (it for it in self._weights if it not in self._network.frozen):
            whole = self._gathered(self._parameters[weight.name])
            if self._env.rank == 0:
                found[weight] = whole.cpu() if self._sharded else whole
        return found

    def adapters(self) -> dict[Weight, Adapter]:
        """On the CPU."""
        found = {}
        for weight in self._weights:
            names = adapter_names(weight.name)
            if self.lora and names[0] in self._parameters:
                down, up = (self._gathered(self._parameters[name]).cpu() for name in names)
                found[weight] = down, up, self.lora.scale
        return found

    def state(self) -> dict[str, Tensor]:
        """What resuming needs besides the saved weights, for the first process."""
        found = {}
        saved_exactly = not self.lora and self._config.save_dtype in (None, "float32")
        for name, parameter in self.trained.items():
            tensors = {f"{name}.{key}": self._optimiser.state[parameter][key] for key in _MOMENTS}
            for key, tensor in (tensors | ({} if saved_exactly else {name: parameter})).items():
                whole = self._gathered(tensor)
                if self._env.rank == 0:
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
                state["step"] = torch.tensor(float(step), device=self._env.device)
                self._optimiser.state[parameter] = state

    def _clip_gradients(self) -> float:
        """Returns the norm that they had."""
        gradients = [p.grad for p in self.trained.values() if p.grad is not None]
        limit = self._config.max_grad_norm
        if self._legacy or self._sharded or not native.takes(*gradients):
            total = torch.nn.utils.get_total_norm(gradients)
            if limit:
                torch.nn.utils.clip_grads_with_norm_(self.trained.values(), limit, total)
            return self._gathered(total).item()
        norm = math.sqrt(sum(native.call("sum_of_squares", it.reshape(-1)) for it in gradients))
        # The fused AdamW divides by this as it reads the gradients, which saves a pass over them.
        divisor = torch.tensor((norm + 1e-6) / limit) if limit and norm + 1e-6 > limit else None
        self._optimiser.grad_scale = divisor  # type: ignore[attr-defined]
        return norm

    def _outputs(self, corpus: Corpus, indices: list[int]) -> list[tuple[list[int], Tensor]]:
        """This process's passes, and the network's output for each, with no gradients."""
        parts = self._micro_batches(corpus, indices)
        self._network.eval()
        with torch.no_grad(), self.arena.active():
            return [(part, self._pass(self._network, corpus, part).cpu()) for part in parts]

    def _pass(self, network: nn.Module, corpus: Corpus, indices: list[int]) -> Tensor:
        batch = Batch.of(corpus, indices, self._env.device)
        kind = self._network.training, batch.parents is None  # each has kernels of its own
        with self._kernel_check.first_pass(kind), self._autocast():
            output: Tensor = network(batch)
        return output

    def _means(self, total: Tensor, count: int) -> dict[str, float]:
        sums = zip(self._objective.weights, self._env.sum(total.tolist()), strict=True)
        return {name: value / count for name, value in sums}

    def _loader(self, model: Model, graph: Graph) -> Loader:
        if self._config.from_scratch:
            return initial_weights(graph, model.config, self._config.seed)
        # A frozen matrix that is stored and multiplied in bfloat16 gains nothing from float32.
        narrow = self.lora and self.dtype == torch.bfloat16 and not self._sharded

        def load(weight: Weight) -> Tensor | FrozenMatrix:
            if weight in self.quantised:
                return self.quantised.load(weight)
            if (source := model.weights.get(weight)) is None:
                return initial_weights(graph, model.config, self._config.seed)(weight)
            keep = narrow and source.dtype == "bf16" and weight.is_matrix
            dtype = torch.bfloat16 if keep else torch.float32
            return torch.tensor(source.to_float32(), dtype=dtype).contiguous()

        return load

    def _distribute(self, network: Network) -> nn.Module:
        env = self._env
        if self._sharded:
            from torch.distributed.device_mesh import init_device_mesh
            from torch.distributed.fsdp import fully_shard

            mesh = init_device_mesh(env.device.type, (env.size,))
            for module in (*network.blocks, network):  # the root keeps tied weights together
                fully_shard(module, mesh=mesh, reshard_after_forward=True)
            return network
        network.to(env.device)
        if env.size == 1:
            return network
        return nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=True)

    def _micro_batches(self, corpus: Corpus, indices: list[int]) -> list[list[int]]:
        limit = self._config.micro_batch_tokens or self._config.batch_tokens
        return split_between_ranks(corpus, indices, self._env.size, limit)[self._env.rank]

    def _gradient_sync(self, last: bool) -> AbstractContextManager[Any]:
        """DDP exchanges gradients once a step. FSDP2 does in each pass, to keep them sharded."""
        if isinstance(self._forward, nn.parallel.DistributedDataParallel) and not last:
            return self._forward.no_sync()
        return nullcontext()

    def _autocast(self) -> AbstractContextManager[Any]:
        enabled = self.dtype == torch.bfloat16
        return torch.autocast(self._env.device.type, torch.bfloat16, enabled=enabled)

    def _gathered(self, tensor: Any) -> Tensor:
        whole: Tensor = tensor.detach().full_tensor() if self._sharded else tensor.detach()
        return whole

    def _placed_like(self, tensor: Tensor, like: Any) -> Tensor:
        tensor = tensor.to(self._env.device, copy=True)
        if not self._sharded:
            return tensor
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)


def check_memory(
    model: Model, config: TrainConfig, env: DistributedEnv, quantised: QuantisedWeights
) -> None:
    """The OOM killer would end the process without a message, so check before loading."""
    weights = mtp.for_training(model.graphs).find(Weight)
    count = sum(torch.Size(weight.shape).numel() for weight in weights)
    with_state = env.device.type == "cpu" and not config.lora_rank
    # Weights, and with them gradients and two moments.
    each = max(4, 16 // (env.size if config.parallel == "fsdp" else 1)) if with_state else 4
    floats = sum(torch.Size(weight.shape).numel() for weight in weights if weight not in quantised)
    held = quantised.nbytes if env.device.type == "cpu" else 0
    needed, free = (floats * each + held) * env.local_size, free_memory()
    if env.sum([needed > free])[0]:
        hint = "; try --quant q4_0" if config.lora_rank and not quantised else ""
        raise MemoryBudgetError(
            f"training {count:,} parameters needs at least {needed / 2**30:.1f} GiB of memory, "
            f"and {free / 2**30:.1f} GiB are free" + ("; try --lora-rank" if with_state else hint)
        )


def _compute_dtype(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        name = "bfloat16" if native else "float32"
    return torch.bfloat16 if name == "bfloat16" else torch.float32
