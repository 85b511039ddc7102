"""A training run from its options to its checkpoint."""

import hashlib
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch

from unpad.errors import MemoryBudgetError, NumericalError, OptionError
from unpad.models.weight_mapper import has_mtp
from unpad.training.batches import BatchSchedule
from unpad.training.config import TrainConfig
from unpad.training.corpus import Corpus, read_corpus
from unpad.training.distributed import DistributedEnv, joined
from unpad.training.examples import Columns, ExampleTokenizer
from unpad.training.folder import PLOT, CheckpointWriter
from unpad.training.initial_model import InitialModel
from unpad.training.plot import loss_plot
from unpad.training.trainer import Trainer

SAVE_SECONDS = 300
_EVALUATIONS = 10


class Callback(Protocol):
    def tell(self, message: str) -> None: ...

    def measured(self, entry: Mapping[str, Any], steps: int) -> None:
        """`entry` is a line of the metrics file."""

    def wants_to_stop(self) -> bool:
        """Asked once a step. The run then saves, and can be resumed."""


@dataclass(frozen=True)
class Summary:
    out: str
    finished: bool
    steps: int
    loss: float | None  # of the last step
    held_out_loss: float | None
    tokens: int
    tokens_per_second: float | None
    padding_saved: float  # the share of padded batches that would have been padding

    @classmethod
    def of(cls, folder: CheckpointWriter, finished: bool) -> "Summary":
        last: dict[str, Any] = {}
        totals = dict.fromkeys(("tokens", "padded_tokens", "seconds"), 0)
        for entry in folder.history():
            last |= entry
            totals = {name: total + entry.get(name, 0) for name, total in totals.items()}
        tokens, padded, seconds = totals.values()
        losses = last.get("loss"), last.get("held_out_loss")
        rate, saved = tokens / seconds if seconds else None, 1 - tokens / padded if padded else 0.0
        return cls(str(folder.path), finished, last.get("step", 0), *losses, tokens, rate, saved)


def train(options: TrainConfig, observer: Callback) -> Summary:
    """Under torchrun, every process calls this with the same options."""
    with (
        joined(options.device, options.threads) as cluster,
        closing(CheckpointWriter(options.out.expanduser())) as folder,
    ):
        try:
            return _Run(options, observer, cluster, folder).finish()
        except (MemoryError, RuntimeError) as error:
            exhausted = isinstance(error, MemoryError | torch.OutOfMemoryError)
            if not exhausted and "can't allocate memory" not in str(error):
                raise
            raise MemoryBudgetError(
                "out of memory; try --micro-batch-tokens or --recompute, which keep the result, "
                "or else a smaller --max-length or --lora-rank"
            ) from None


class _Run:
    def __init__(
        self,
        options: TrainConfig,
        observer: Callback,
        cluster: DistributedEnv,
        folder: CheckpointWriter,
    ):
        self._options, self._observer = options, observer
        self._cluster, self._folder = cluster, folder
        permits = {"resume": options.resume, "overwrite": options.overwrite}
        cluster.on_first(lambda: folder.check(**permits))
        columns = Columns(options.columns)
        base = InitialModel.open(options)
        _refuse_own_input(folder.path, base)
        if "frequency_divisors" in (base.model.config.get("rope_parameters") or {}):
            observer.tell(
                "this GGUF file gives its RoPE scaling as a table, which only unpad will read from "
                "the result; for transformers, start from the safetensors checkpoint"
            )
        if not options.mtp_weight and has_mtp(base.checkpoint):
            observer.tell("the model's MTP head is left out; --mtp-weight 0.3 trains and keeps it")
        self._corpus, self._held_out = self._read(
            base, ExampleTokenizer(base.tokenizer, base.eos, columns)
        )
        self._plan = BatchSchedule(
            self._corpus.lengths,
            options.batch_tokens,
            options.seed,
            epochs=options.epochs,
            steps=options.steps,
        )
        # Whatever can be refused comes before the folder is touched.
        self._learner = Trainer(base.model, options, cluster)
        run = {"the model": _digest(base, options), "the tokenized data": self._corpus.digest}
        run |= options.decisive()
        self._saved = cluster.on_first(lambda: folder.start(run, base.side_files(), **permits))
        self._saved_at = time.monotonic()

    def finish(self) -> Summary:
        done, steps, folder = self._saved, self._plan.steps, self._folder
        if done == steps:
            self._observer.tell(f"the run in {folder.path} had already finished")
            return self._cluster.on_first(lambda: Summary.of(folder, True))
        if done:
            with folder.saved_tensors(done) as read:
                self._learner.restore(read, done)
        self._cluster.on_first(lambda: folder.rewind(done))
        self._introduce()
        try:
            finished = self._loop()
        except NumericalError as error:
            kept = f"The checkpoint of step {self._saved} is intact" if self._saved else ""
            raise NumericalError(
                f"{error}. {kept or 'No checkpoint was written'}; try a lower --learning-rate"
            ) from None
        return self._cluster.on_first(lambda: Summary.of(folder, finished))

    def _read(self, base: InitialModel, encoder: ExampleTokenizer) -> tuple[Corpus, Corpus | None]:
        options, context = self._options, base.model.context
        if (options.max_length or 0) > context:
            raise OptionError(f"--max-length {options.max_length} is past the context of {context}")

        def read(paths: Sequence[Path]) -> Corpus:
            return read_corpus(
                paths,
                encoder,
                options,
                max_length=options.max_length or min(context, options.batch_tokens),
                vocab_size=base.model.vocab_size,
                tell=self._observer.tell,
            )

        if options.eval_data:
            return read(options.data), read([options.eval_data])
        return read(options.data).split(options.holdout, options.seed)

    def _introduce(self) -> None:
        corpus, cluster, tell = self._corpus, self._cluster, self._observer.tell
        held_out = f"{len(self._held_out):,} more" if self._held_out else "none"
        tell(
            f"{len(corpus):,} sequences with {corpus.lengths.sum():,} tokens and "
            f"{corpus.targets.sum():,} targets; {held_out} held out"
        )
        count = sum(parameter.numel() for parameter in self._learner.trained.values())
        place = f"{cluster.size} processes" if cluster.size > 1 else cluster.device
        tell(
            f"training {count:,} parameters on {place} in "
            f"{str(self._learner.dtype).removeprefix('torch.')} for {self._plan.steps:,} steps"
            + (f", from step {self._saved:,}" if self._saved else "")
        )

    def _loop(self) -> bool:
        """Weights are saved only once they have given a finite loss, so saving lags by a pass."""
        options, learner, steps = self._options, self._learner, self._plan.steps
        corpus, eval_every = self._corpus, options.eval_every or math.ceil(steps / _EVALUATIONS)
        for done, (epoch, indices) in enumerate(self._plan.after(self._saved), self._saved):
            if done % eval_every == 0:
                self._evaluate(done)
            started = time.perf_counter()
            losses, norm = learner.find_gradients(corpus, indices, done)
            seconds = time.perf_counter() - started
            _require_finite(sum(losses.values()), f"the loss of step {done + 1}")
            _require_finite(norm, f"the gradient's norm in step {done + 1}")

            stop, due = self._cluster.sum([self._observer.wants_to_stop(), self._is_due(done)])
            if (stop or due) and done > self._saved:
                self._save(done)
            if stop:
                return False

            started = time.perf_counter()
            learning_rate = options.learning_rate_at(done, steps)
            learner.update(learning_rate)
            lengths = corpus.lengths[indices]
            self._log(
                step=done + 1,
                epoch=epoch,
                **losses,
                learning_rate=learning_rate,
                gradient_norm=norm,
                tokens=int(lengths.sum()),
                targets=int(corpus.targets[indices].sum()),
                padded_tokens=int(lengths.max()) * len(lengths),
                seconds=seconds + time.perf_counter() - started,
            )
        if self._held_out:
            self._evaluate(steps)
        else:
            losses = learner.evaluate(corpus, indices)
            _require_finite(sum(losses.values()), "the loss after the last step")
        self._save(steps)
        return True

    def _is_due(self, done: int) -> bool:
        if every := self._options.save_every:
            return done % every == 0
        return time.monotonic() - self._saved_at > SAVE_SECONDS

    def _evaluate(self, done: int) -> None:
        if self._held_out:
            losses = self._learner.evaluate(self._held_out, range(len(self._held_out)))
            _require_finite(sum(losses.values()), f"the held-out loss after step {done}")
            self._log(step=done, **{f"held_out_{name}": loss for name, loss in losses.items()})

    def _log(self, **entry: float) -> None:
        self._cluster.on_first(lambda: self._folder.log(entry))
        self._observer.measured(entry, self._plan.steps)

    def _save(self, done: int) -> None:
        weights = self._learner.merged_weights()
        state = self._learner.state() if done < self._plan.steps else {}
        self._cluster.on_first(lambda: self._folder.save(done, weights, state))
        self._cluster.on_first(self._plot)
        self._saved, self._saved_at = done, time.monotonic()

    def _plot(self) -> None:
        try:
            self._folder.write(PLOT, loss_plot(self._folder.history()))
        except ImportError:
            self._observer.tell(f"no {PLOT}: matplotlib is not installed")


def _require_finite(value: float, what: str) -> None:
    if not math.isfinite(value):
        raise NumericalError(f"{what} is {value}")


def _refuse_own_input(out: Path, base: InitialModel) -> None:
    for source in (base.checkpoint, base.tokenizer_source):
        if out.exists() and out.samefile(source.path):
            raise OptionError(f"--out {out} holds {source.name}, which this run reads; use another")


def _digest(base: InitialModel, options: TrainConfig) -> str:
    """Of the config and a row of each weight: enough to tell two checkpoints of one shape apart."""
    digest = hashlib.sha256(repr(sorted(base.model.config.items())).encode())
    for source in () if options.from_scratch else base.model.weights.values():
        digest.update(source.open()(0, 1).tobytes())
    return digest.hexdigest()
