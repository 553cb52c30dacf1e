"""The training loop: a trial for each penalty with early stopping, then the refit."""

import dataclasses
import math
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn

from forerec import checkpoint
from forerec.data import Prepared
from forerec.errors import InputError
from forerec.metrics import BinaryMetrics
from forerec.pipeline import prefetch
from forerec.tables import dense_parameters
from forerec.training.folder import RunFolder
from forerec.training.job import Job
from forerec.training.learner import Learner
from forerec.training.linear import solve_linear
from forerec.training.measuring import BATCH_SIZE, measure
from forerec.training.passes import Passes, Upcoming
from forerec.training.penalty import RowPenalty
from forerec.training.progress import Progress
from forerec.training.recipe import Recipe
from forerec.training.stopping import Stopped, StopRequest

LAST_RATE = 0.05  # Learning rates fall in a straight line to this share of their first value.
SYNC_STEPS = 8  # How often ranks add up their losses and agree on whether a signal came.
# The deep part must beat the linear term by this much log likelihood over all validation rows. A model that
# is no better passes with a chance of at most e ** -EVIDENCE.
EVIDENCE = 2.0
# Unless steps are given, a checkpoint is due this long after the last one, or later if saving would otherwise
# take more than this share of the time.
CHECKPOINT_SECONDS, CHECKPOINT_SHARE = 60.0, 0.05


class Trainer:
    """Every method is called by all ranks. `progress` is the same on all of them, but for its seconds."""

    def __init__(
        self,
        job: Job,
        folder: RunFolder,
        model: nn.Module,
        prepared: Prepared,
        recipe: Recipe,
        checkpoint_every: int | None,
        trace: Path | None,
    ) -> None:
        self.job, self.folder, self.model, self.prepared, self.recipe = job, folder, model, prepared, recipe
        self.checkpoint_every = checkpoint_every
        self.seed = prepared.encoder.options.seed
        self.learner = Learner(model, recipe, self.seed)
        self._upcoming = Upcoming()
        weights = sum(parameter.numel() for parameter in dense_parameters(model))
        job.threads.expect_steps_of(weights * recipe.batch_size // job.world_size)
        self.pipeline = prefetch(model, self._upcoming, trace=trace)
        self.stop = StopRequest()
        self.progress = Progress()
        self._best_metrics: BinaryMetrics | None = None
        if job.on_first(folder.checkpoint.exists):
            self.progress = Progress(**checkpoint.load(folder.checkpoint, model, self.learner.optimizers))
            job.watcher.say(f"resuming after step {self.progress.steps:,}")
        self._started = time.monotonic() - self.progress.seconds
        self._checkpoint_due = time.monotonic() + CHECKPOINT_SECONDS if checkpoint_every is None else math.inf

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def search(self) -> BinaryMetrics | None:
        """Run the trials, and leave the best model in the folder. Returns its validation metrics."""
        progress, recipe = self.progress, self.recipe
        passes = Passes([self.prepared.train], recipe.batch_size, self.seed)
        if recipe.solve_linear and progress.steps == 0:
            self._restart()
            self._solve_linear(passes)
            self._evaluate(0.0, None)
        for penalty in recipe.penalties[progress.trial :]:
            self._train(passes, penalty, recipe.epochs * passes.steps_per_epoch, trial=True)
            progress.trial, progress.step = progress.trial + 1, 0
        if not self.prepared.valid.rows:
            checkpoint.save(self.folder.best, self.model)
        elif self._best_metrics is None:  # The best model dates from before a resume.
            checkpoint.load(self.folder.best, self.model)
            self._best_metrics = self._measure()
        return self._best_metrics

    def refit(self, best: dict[str, Any]) -> None:
        """Repeat the best trial up to its best epoch, on the training and the held-out rows."""
        passes = Passes([self.prepared.train, self.prepared.valid], self.recipe.batch_size, self.seed)
        self.job.watcher.say("training again with the held-out rows included")
        if self.progress.step == 0 and self.recipe.solve_linear:
            if not best["step"]:  # Or the unused deep part would be the last trial's, except after a resume.
                checkpoint.load(self.folder.best, self.model)
            self._solve_linear(passes)
        if best["step"]:
            self._train(passes, best["penalty"], round(best["epoch"] * passes.steps_per_epoch), trial=False)

    def _restart(self) -> None:
        rows, positives = self.prepared.train.rows, self.prepared.train.positives
        base_logit = math.log((positives + 0.5) / (rows - positives + 0.5))
        self.learner.restart(base_logit, tables=self.progress.steps > 0)

    def _solve_linear(self, passes: Passes) -> None:
        self.job.watcher.advance("solving the linear term", 0)
        self.progress.linear_penalties = solve_linear(
            self.job, self.model, self.prepared.encoder, passes.whole(), self.progress.linear_penalties
        )
        self.learner.use_deep_part(False)

    def _train(self, passes: Passes, penalty: float, stop: int, trial: bool) -> None:
        job, progress, recipe = self.job, self.progress, self.recipe
        if progress.step == 0:
            self._restart()
            self.learner.use_deep_part(True)
        if progress.evaluations_since_trial_best() >= recipe.patience:
            return
        shares = RowPenalty(self.prepared.encoder.features, passes.whole(), job.device) if penalty else None
        horizon = recipe.epochs * passes.steps_per_epoch
        loss = torch.zeros((), dtype=torch.float64, device=job.device)
        self._upcoming.batches = passes.steps(job, progress.step, stop)
        for batch in self.pipeline:
            loss += self.learner.step(batch, 1 - (1 - LAST_RATE) * progress.step / horizon, penalty, shares)
            progress.step, progress.steps = progress.step + 1, progress.steps + 1
            progress.rows += batch.total
            job.threads.adjust()
            job.watcher.advance("training", progress.step, stop)
            evaluating = trial and (progress.step % recipe.evaluate_every == 0 or progress.step == stop)
            saving = self.checkpoint_every is not None and progress.steps % self.checkpoint_every == 0
            if not (evaluating or saving or progress.step % SYNC_STEPS == 0 or progress.step == stop):
                continue
            signal, due = self._synchronise(float(loss))
            loss.zero_()
            if evaluating:
                self._evaluate(progress.step / passes.steps_per_epoch, penalty)
            if saving or signal or due:
                self._save_checkpoint()
            if signal:
                raise Stopped(signal, f"stopped after step {progress.steps:,}; add --resume to carry on")
            if evaluating and progress.evaluations_since_trial_best() >= recipe.patience:
                break

    def _save_checkpoint(self) -> None:
        began, self.progress.seconds = time.monotonic(), self.seconds
        extra = dataclasses.asdict(self.progress)
        checkpoint.save(self.folder.checkpoint, self.model, self.learner.optimizers, extra=extra)
        if self.checkpoint_every is None:
            now = time.monotonic()
            self._checkpoint_due = now + max(CHECKPOINT_SECONDS, (now - began) / CHECKPOINT_SHARE)

    def _synchronise(self, loss: float) -> tuple[int, bool]:
        """Add this rank's loss to the progress.

        Returns the signal that any rank has received, or 0, and whether any rank's clock wants a checkpoint.
        """
        mine = torch.zeros(2 + self.job.world_size, dtype=torch.float64)
        mine[0], mine[1] = loss, time.monotonic() >= self._checkpoint_due
        mine[2 + self.job.rank] = self.stop.number
        total, due, *signals = self.job.sum(mine).tolist()
        if not math.isfinite(total):
            raise InputError(
                f"the loss is not finite by step {self.progress.step:,}; "
                "lower table_lr and dense_lr under [train] in --config"
            )
        self.progress.loss += total
        return int(max(signals)), due > 0

    def _measure(self) -> BinaryMetrics:
        job = self.job
        batches = self.prepared.valid.batches(
            BATCH_SIZE, rank=job.rank, world_size=job.world_size, shuffle=False
        )
        return measure(job, self.model, batches)

    def _evaluate(self, epoch: float, penalty: float | None) -> None:
        """Add to the history, and keep the model if it is the best so far."""
        progress = self.progress
        metrics = self._measure() if self.prepared.valid.rows else None
        result = metrics.result() if metrics else None
        record = {
            "trial": progress.trial,
            "penalty": penalty,
            "step": progress.step,
            "epoch": epoch,
            "train_logloss": progress.loss / progress.rows if progress.rows else None,
            "valid_logloss": result["logloss"] if result else None,
            "valid_auc": result["auc"] if result else None,
            "seconds": round(self.seconds, 3),
        }
        progress.history.append(record)
        progress.loss, progress.rows = 0.0, 0
        self.job.watcher.say(describe(record))
        if result is None:
            progress.best = record
        elif progress.to_beat is None or result["logloss"] < progress.to_beat:
            checkpoint.save(self.folder.best, self.model)
            progress.best, self._best_metrics = record, metrics
            progress.to_beat = result["logloss"] - (0 if progress.step else EVIDENCE / result["rows"])


def describe(record: dict[str, Any]) -> str:
    """One line for a record of the history."""
    labels = {"train_logloss": "train log loss", "valid_logloss": "valid log loss", "valid_auc": "valid AUC"}
    parts = [f"epoch {record['epoch']:.3g}" if record["step"] else "linear term alone"]
    parts += [f"penalty {record['penalty']:g}"] if record["penalty"] else []
    parts += [f"{label} {record[key]:.4f}" for key, label in labels.items() if record[key] is not None]
    return ", ".join(parts)
