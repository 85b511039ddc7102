"""The training loop: data, steps, evaluation and checkpoints."""

import gc
import hashlib
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from contextvars import copy_context
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import torch

from unpad.errors import (
    DataError,
    MemoryBudgetError,
    NumericalError,
    OptionError,
    UnpadError,
    UnsupportedError,
)
from unpad.models import Model
from unpad.models.preview import muted_log, previews
from unpad.models.weight_mapper import has_mtp
from unpad.nn.gpu_errors import gpu_error
from unpad.sizes import show_bytes
from unpad.text.chat import template_time
from unpad.training.batches import BatchSchedule, advice_on_few_steps
from unpad.training.bundles import shared_tokens
from unpad.training.columns import Columns
from unpad.training.config import TrainConfig
from unpad.training.corpus import Corpus, read_corpus
from unpad.training.data_report import WARNING
from unpad.training.distributed import DistributedEnv, init_distributed
from unpad.training.examples import ExampleTokenizer
from unpad.training.folder import PLOT, CheckpointWriter
from unpad.training.initial_model import InitialModel
from unpad.training.legacy_examples import LegacyTokenizer
from unpad.training.lora import Lora
from unpad.training.plot import loss_plot
from unpad.training.quantised import QuantisedWeights, with_small_passes
from unpad.training.reference import Reference
from unpad.training.saving import Saver, advice_on_rounding
from unpad.training.totals import Totals
from unpad.training.trainer import Trainer, check_memory

_SAVE_SECONDS = 300
_EVALUATIONS = 10
_DATA = "the tokenized data"

_Corpora = tuple[Corpus, Corpus | None]  # to train on, and held out


class Callback(Protocol):
    def tell(self, message: str) -> None:
        """A message that starts with `WARNING` is about something that may spoil the result."""

    def measured(self, entry: Mapping[str, Any], steps: int) -> None:
        """`entry` is a line of the metrics file."""

    def wants_to_stop(self) -> bool:
        """Called once a step. If True, the run saves and stops, and can be resumed."""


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
    sharing_saved: float = 0.0  # the share of the sequences' tokens that repeated a prefix
    held_out_reward_accuracy: float | None = None  # of DPO

    @classmethod
    def of(cls, writer: CheckpointWriter, finished: bool) -> "Summary":
        last: dict[str, Any] = {}
        totals = Totals()
        for entry in writer.history():
            last |= entry
            totals.add(entry)
        return cls(
            out=str(writer.path),
            finished=finished,
            steps=last.get("step", 0),
            loss=last.get("loss"),
            held_out_loss=last.get("held_out_loss"),
            tokens=totals.tokens,
            tokens_per_second=totals.rate,
            padding_saved=totals.padding_saved,
            sharing_saved=totals.sharing_saved,
            held_out_reward_accuracy=last.get("held_out_reward_accuracy"),
        )


def train(config: TrainConfig, callback: Callback) -> Summary:
    """Under torchrun, every rank calls this with the same config."""
    with init_distributed(config.device, config.threads) as env:
        progress = _Progress()
        try:
            return _train_on(env, config, callback, progress)
        except (MemoryBudgetError, UnsupportedError) as error:
            chose_gpu = config.device == "auto" and env.device.type == "cuda" and env.size == 1
            if not (chose_gpu and progress.is_starting):
                raise
            callback.tell(f"{WARNING}training on the CPU, since on the GPU: {error}")
    gc.collect()
    with suppress(RuntimeError):  # after a kernel's fault, every call to CUDA raises
        torch.cuda.empty_cache()
    # Any run in the folder is the one just begun, which has saved nothing.
    begun = progress.has_begun_folder and not config.resume
    return train(replace(config, device="cpu", overwrite=config.overwrite or begun), callback)


@dataclass
class _Progress:
    is_starting: bool = False  # the device is in use, and has not yet finished a step
    has_begun_folder: bool = False


def _train_on(
    env: DistributedEnv, config: TrainConfig, callback: Callback, progress: _Progress
) -> Summary:
    out = config.out.expanduser()
    with closing(CheckpointWriter(out, adapter_only=config.adapter_only)) as writer:
        try:
            return _Run(config, callback, env, writer, progress).run()
        except UnpadError:
            raise
        except Exception as error:
            exhausted = isinstance(error, MemoryError | torch.OutOfMemoryError)
            if exhausted or "can't allocate memory" in str(error):
                raise MemoryBudgetError(
                    "out of memory; try --micro-batch-tokens or --recompute, which keep the "
                    "result, or else a smaller --max-length or --lora-rank"
                ) from None
            if env.device.type == "cuda" and progress.is_starting:
                raise gpu_error(error) from error
            raise


class _Run:
    def __init__(
        self,
        config: TrainConfig,
        callback: Callback,
        env: DistributedEnv,
        writer: CheckpointWriter,
        progress: _Progress,
    ) -> None:
        self._progress = progress
        self._config, self._callback, self._env, self._writer = config, callback, env, writer
        mode = {"resume": config.resume, "overwrite": config.overwrite}
        env.on_main(lambda: writer.check(**mode))
        self._legacy_arithmetic = config.resume and env.on_main(writer.legacy_arithmetic)
        columns = Columns(config.columns, config.asked_objective)
        with previews() as preview:  # whatever is refused, is refused before the weights' download
            initial = InitialModel.open(config, preview)
            _refuse_overwriting_input(writer.path, initial)
            Lora.of(initial.model, config)  # checks --lora-modules
            if not (config.mtp_weight or config.adapter_only) and has_mtp(initial.checkpoint):
                callback.tell(
                    "the model's MTP head is left out; --mtp-weight 0.3 trains and keeps it"
                )
            # A template that writes today's date would give other tokens when the run resumes.
            context = copy_context()
            started = env.on_main(lambda: writer.start_time(resume=config.resume))
            context.run(template_time.set, started)
            self._corpus, self._held_out = context.run(self._read_data, initial, columns)
            self._config = config = self._with_defaults(initial.model)
        if initial.checkpoint.headers_only or initial.tokenizer_source.headers_only:
            with muted_log():
                initial = InitialModel.open(config)
        self._schedule = BatchSchedule(
            self._corpus, config.batch_tokens, config.seed, epochs=config.epochs, steps=config.steps
        )
        self._rounding_advice = advice_on_rounding(initial.model, config, self._schedule.steps)
        self._reference = Reference(self._corpus, self._held_out, self._schedule)
        # Every check of the input comes before the output folder is changed.
        progress.is_starting = True
        self._trainer = Trainer(initial.model, config, env, legacy=self._legacy_arithmetic)
        model, data = _model_digest(initial, config), self._corpus.digest
        run = {"the model": model, _DATA: data} | config.hyperparameters()
        run["whether only the adapter is saved (--save-dtype none)"] = config.adapter_only or None
        self._saver = saver = Saver(initial, self._trainer, config, env, writer)
        self._saved_step = env.on_main(lambda: writer.start(run, saver.model_files, **mode))
        self._saved_at, progress.has_begun_folder = time.monotonic(), True

    def run(self) -> Summary:
        done, steps, writer = self._saved_step, self._schedule.steps, self._writer
        if done == steps:
            self._callback.tell(f"the run in {writer.path} had already finished")
            return self._env.on_main(lambda: Summary.of(writer, True))
        if done:
            with writer.saved_tensors(done) as read:
                self._reference.restore(read)
                self._reference.compute(self._trainer, self._callback.tell)
                self._trainer.restore(read, done)
        self._env.on_main(lambda: writer.rewind(done))
        self._log_setup()
        self._reference.compute(self._trainer, self._callback.tell)
        try:
            finished = self._loop()
        except NumericalError as error:
            intact = f"The checkpoint of step {self._saved_step} is intact"
            kept = intact if self._saved_step else "No checkpoint was written"
            raise NumericalError(f"{error}. {kept}; try a lower --learning-rate") from None
        return self._env.on_main(lambda: Summary.of(writer, finished))

    def _with_defaults(self, model: Model) -> TrainConfig:
        """Those that depend on the data and the weights. Raises if the weights do not fit."""
        config, env = self._config.for_data(paired=self._corpus.paired), self._env
        quantised = QuantisedWeights(model, config, env.device, legacy=self._legacy_arithmetic)
        check_memory(model, config, env, quantised)
        if not quantised:
            return config
        return with_small_passes(config, model.graph, env.device, int(self._corpus.lengths.max()))

    def _read_data(self, initial: InitialModel, columns: Columns) -> _Corpora:
        """A run that release 0.1.0 began keeps that release's tokens, which fix its steps."""
        stops, tell = initial.listed_eos_ids(), self._callback.tell
        merges = self._config.resume and self._env.on_main(self._writer.merges_system)
        tokenizer = ExampleTokenizer(
            initial.tokenizer, initial.eos, columns, stops, merges_system=merges
        )
        begun = self._config.resume and self._env.on_main(self._writer.legacy_run)
        if not begun:
            return self._read(initial, tokenizer, tell)
        legacy, messages = None, list[str]()
        with suppress(UnpadError):
            old = LegacyTokenizer(initial.tokenizer, initial.eos, self._config.columns)
            legacy = self._read(initial, old, lambda message: None)
        if legacy is None or legacy[0].digest != begun.get(_DATA):
            return self._read(initial, tokenizer, tell)
        try:
            if self._read(initial, tokenizer, messages.append)[0].digest == legacy[0].digest:
                for message in messages:
                    tell(message)
                return legacy
            said = [m.removeprefix(WARNING) for m in messages if m.startswith(WARNING)]
        except UnpadError as error:
            said = [str(error)]
        tell(
            f"{WARNING}an earlier release began this run, and read its data differently, so it may "
            "be learning padding, masked tokens, rejected answers or wrongly rendered chats. It "
            "goes on with the tokens that it began with; --overwrite in place of --resume starts "
            "again on the corrected ones"
        )
        for message in said:
            tell(f"a new run would say: {message}")
        return legacy

    def _read(
        self, initial: InitialModel, tokenizer: ExampleTokenizer, tell: Callable[[str], None]
    ) -> _Corpora:
        config, context = self._config, initial.model.context
        if (config.max_length or 0) > context:
            raise OptionError(f"--max-length {config.max_length} is past the context of {context}")

        def read(paths: Sequence[Path]) -> Corpus:
            corpus = read_corpus(
                paths,
                tokenizer,
                config,
                max_length=config.max_length or min(context, config.batch_tokens),
                vocab_size=initial.model.vocab_size,
                tell=tell,
            )
            return replace(corpus, shares=not self._legacy_arithmetic)

        corpus = read(config.data)
        if not config.eval_data:
            return corpus.split(config.holdout, config.seed)
        held_out = read([config.eval_data])
        if held_out.paired != corpus.paired:
            raise DataError(
                f"{config.eval_data} has {held_out.describe()}, but the training data has "
                f"{corpus.describe()}; --objective reads both in one way"
            )
        return corpus, held_out

    def _log_setup(self) -> None:
        corpus, env, tell = self._corpus, self._env, self._callback.tell
        held_out = f"{len(self._held_out) // corpus.sides:,} more" if self._held_out else "none"
        tell(
            f"{corpus.describe()} with {corpus.lengths.sum():,} tokens and "
            f"{corpus.targets.sum():,} targets; {held_out} held out"
        )
        count = sum(parameter.numel() for parameter in self._trainer.trained.values())
        steps = self._schedule.steps
        where = f"{env.size} processes" if env.size > 1 else env.device
        tell(
            f"training {count:,} parameters on {where} in "
            f"{str(self._trainer.dtype).removeprefix('torch.')} "
            + ("for 1 step" if steps == 1 else f"for {steps:,} steps")
            + (f", from step {self._saved_step:,}" if self._saved_step else "")
        )
        if quantised := self._trainer.quantised:
            tell(
                f"the frozen weights stay quantised, in {show_bytes(quantised.nbytes)}"
                + (", and activations are recomputed" if self._config.recompute else "")
            )
            if not (self._config.adapter_only or self._config.save_dtype):
                tell(
                    "they are saved merged in float32 too; --save-dtype none saves only the adapter"
                )
        if self._saver.export and (limit := self._saver.export.limit()):
            tell(limit)
        few_steps = advice_on_few_steps(steps, corpus, self._config)
        for advice in filter(None, (few_steps, self._rounding_advice)):
            tell(WARNING + advice)

    def _loop(self) -> bool:
        """Saves between the backward pass and the update: those weights gave a finite loss."""
        config, trainer, steps = self._config, self._trainer, self._schedule.steps
        corpus, eval_every = self._corpus, config.eval_every or math.ceil(steps / _EVALUATIONS)
        first = self._saved_step
        for done, (epoch, indices) in enumerate(self._schedule.remaining(first), first):
            if done % eval_every == 0:
                self._evaluate(done)
            started = time.perf_counter()
            losses, norm = trainer.find_gradients(corpus, indices, done)
            seconds = time.perf_counter() - started
            _require_finite(sum(losses.values()), f"the loss of step {done + 1}")
            _require_finite(norm, f"the gradient's norm in step {done + 1}")

            stop, due = self._env.sum([self._callback.wants_to_stop(), self._is_save_due(done)])
            if (stop or due) and done > self._saved_step:
                self._save(done)
            if stop:
                return False

            started = time.perf_counter()
            learning_rate = config.learning_rate_at(done, steps)
            trainer.update(learning_rate)
            self._log(
                step=done + 1,
                epoch=epoch,
                **losses,
                learning_rate=learning_rate,
                gradient_norm=norm,
                **_sizes(corpus, indices),
                seconds=seconds + time.perf_counter() - started,
            )
            self._progress.is_starting = False
        if self._held_out:
            self._evaluate(steps)
        else:
            losses = trainer.evaluate(corpus, indices)
            _require_finite(sum(losses.values()), "the loss after the last step")
        self._save(steps)
        return True

    def _is_save_due(self, done: int) -> bool:
        if every := self._config.save_every:
            return done % every == 0
        return time.monotonic() - self._saved_at > _SAVE_SECONDS

    def _evaluate(self, done: int) -> None:
        if self._held_out:
            losses = self._trainer.evaluate(self._held_out, range(len(self._held_out)))
            _require_finite(sum(losses.values()), f"the held-out loss after step {done}")
            self._log(step=done, **{f"held_out_{name}": loss for name, loss in losses.items()})

    def _log(self, **entry: float) -> None:
        self._env.on_main(lambda: self._writer.log(entry))
        self._callback.measured(entry, self._schedule.steps)

    def _save(self, done: int) -> None:
        self._trainer.arena.release()  # merging and gathering weights need the room
        state = self._trainer.state() if done < self._schedule.steps else {}
        if state:
            state |= self._reference.state()
        self._saver.save(done, state)
        self._env.on_main(self._plot)
        self._saved_step, self._saved_at = done, time.monotonic()

    def _plot(self) -> None:
        try:
            self._writer.write(PLOT, loss_plot(self._writer.history()))
        except ImportError:
            self._callback.tell(f"no {PLOT}: matplotlib is not installed")


def _sizes(corpus: Corpus, indices: list[int]) -> dict[str, int]:
    lengths, shared = corpus.lengths[indices], shared_tokens(corpus, indices)
    return {
        "tokens": int(lengths.sum()) - shared,
        **({"shared_tokens": shared} if corpus.shares else {}),
        "targets": int(corpus.targets[indices].sum()),
        "padded_tokens": int(lengths.max()) * len(lengths),
    }


def _require_finite(value: float, what: str) -> None:
    if not math.isfinite(value):
        raise NumericalError(f"{what} is {value}")


def _refuse_overwriting_input(out: Path, initial: InitialModel) -> None:
    for source in (initial.checkpoint, initial.tokenizer_source):
        if out.exists() and out.samefile(source.path):
            raise OptionError(f"--out {out} holds {source.name}, which this run reads; use another")


def _model_digest(initial: InitialModel, config: TrainConfig) -> str:
    """Hashes the config and one row of each weight, which tells checkpoints of a shape apart."""
    digest = hashlib.sha256(repr(sorted(initial.model.config.items())).encode())
    for source in () if config.from_scratch else initial.model.weights.values():
        digest.update(source.open()(0, 1).tobytes())
    return digest.hexdigest()
