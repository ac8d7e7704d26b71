"""Updates one model on one worker, in step with the replica's other workers."""

import contextlib
import fnmatch
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from tensorway._compat import vllm as compat
from tensorway._errors import Error, MismatchError
from tensorway._plan.output import listed
from tensorway._ref import Ref
from tensorway.vllm._agreement import gather, kind_of, run_together, text_of
from tensorway.vllm._coverage import Coverage, find_ties
from tensorway.vllm._guard import Guard
from tensorway.vllm._messages import InitInfo, UpdateInfo
from tensorway.vllm._plan import Forms, Plan, Slice, describe
from tensorway.vllm._prefetch import Prefetcher, Staging
from tensorway.vllm._reads import read_slices, read_whole

_log = logging.getLogger("vllm.tensorway")

LoadWeights = Callable[[Iterable[tuple[str, torch.Tensor]]], Iterable[str] | None]


class Receiver:
    """What is kept of a model between updates. Make it before any reload has begun."""

    def __init__(self, model: torch.nn.Module, model_config: Any, device: torch.device) -> None:
        self.model, self.model_config, self.device = model, model_config, device
        self.ties = find_ties(model)
        """Found now, since a layerwise reload gives each name a tensor of its own."""
        self.why_unplannable = compat.why_unplannable(model)
        self.plan: Plan | None = None
        """That of the last update which succeeded."""
        self.prefetcher = Prefetcher()
        self._guard: Guard | None = None
        self.spared: set[str] | None = None
        """After updates that failed while writing, the parameters that none of them wrote."""

    def prefetch(self, info: InitInfo) -> None:
        if info.prefetch is not None:
            receipt = None if info.receipt is None else Ref.from_token(info.receipt)
            self.prefetcher.start(Ref.from_token(info.prefetch), self.plan_for, info, receipt)

    def plan_for(self, forms: Forms) -> Plan | None:
        """The plan for such an update, unless it takes a trace of the model's loaders."""
        if (plan := self.plan) is not None and plan.forms == forms:
            return plan
        return Plan(forms, [], list(forms)) if self.why_unplannable else None

    def update(self, parse: Callable[[], UpdateInfo], load_weights: LoadWeights | None) -> None:
        """Runs a whole reload, so that the engine can take no step in the middle of one.

        After a failure, vLLM ends the update only on the workers that have raised. So all of them
        raise, even for a request that only one cannot `parse`.
        """
        update, groups = _Update(self, load_weights), compat.worker_groups()
        who = f"worker {compat.worker_rank()}"
        try:
            with torch.no_grad():
                for step in (lambda: update.prepare(parse()), update.load, update.finish):
                    run_together(step, groups, who)
        except BaseException as error:
            touched = update.touched
            try:
                if isinstance(error, Exception):
                    touched = any(gather(touched, groups))
            finally:
                if touched and update.is_loading:
                    gaps = (
                        set(update.plan.gaps)
                        if update.plan.slices or update.plan is self.plan
                        else set()
                    )
                    self.spared = gaps if self.spared is None else gaps & self.spared
                if touched and self._guard is None:
                    self._guard = Guard(self.model, text_of(error))
            if not isinstance(error, Exception):
                raise
            raise self._explain(error) from error
        self.plan, self.spared = update.plan, None
        if self._guard is not None:
            self._guard.remove()
            self._guard = None

    def _explain(self, error: Exception) -> Error:
        state = "The engine still has its old weights"
        if self._guard is not None:
            state = "The weights may be a mix, so the engine stops if it generates before an update"
        explained = kind_of(error)(f"the weight update failed: {text_of(error)}. {state}")
        explained.out_touched = self._guard is not None
        return explained

    def close(self) -> None:
        """Frees what prefetches have staged."""
        self.prefetcher.close()
        self.prefetcher = Prefetcher()


class _Update:
    """One update's steps, in order. No worker goes on to a step until all have passed the last."""

    plan: Plan

    def __init__(self, receiver: Receiver, load_weights: LoadWeights | None) -> None:
        self._receiver = receiver
        self._model: Any = receiver.model
        self._load_weights = load_weights
        self._staging: Staging | None = None
        self._coverage: Coverage | None = None
        self.is_loading = False
        self.touched = compat.WORKER_RELOADS
        """Whether the model may no longer run as it did."""

    def prepare(self, info: UpdateInfo) -> None:
        """Checks all that can be known before a weight is written."""
        receiver, self._info, self._ref = self._receiver, info, Ref.from_token(info.ref)
        staging = receiver.prefetcher.take(self._ref)
        forms = staging.plan.forms if staging else describe(self._ref)
        plan = receiver.plan_for(forms)
        # An update of other tensors may have replaced the plan by which the slices were fetched.
        if staging and (staging.plan is plan or not staging.plan.slices):
            self._staging, plan = staging, staging.plan
        is_new = plan is None or plan is not receiver.plan
        if plan is not None and not is_new:
            self._require_filled(plan)
        elif receiver.plan and (objections := receiver.plan.objections(forms, self._is_optional)):
            raise MismatchError(listed(objections))

        was_touched, self.touched = self.touched, True
        self.touched = not compat.start_reload(self._model) or was_touched
        if is_new:
            self._coverage = Coverage(compat.checkpoint_parameters(self._model), receiver.ties)
        self.plan = plan or self._trace(forms)
        if receiver.plan is None and receiver.why_unplannable:
            _log.info("This worker reads whole tensors: %s", receiver.why_unplannable)
        if not self.plan.whole:
            self._check_coverage()

    def _trace(self, forms: Forms) -> Plan:
        assert self._coverage is not None
        # A loader that reads its parameter runs in earnest under the trace, and may change it. It
        # has no plan, so the model is known to be intact only if every tensor has one.
        was_touched, self.touched = self.touched, True
        try:
            with self._coverage:
                traced = compat.trace_loads(self._model, forms)
        except RuntimeError as error:
            _log.warning("This worker reads whole tensors: %s", error)
            return Plan(forms, [], list(forms))
        slices = [
            Slice(name, tuple(slice(*side) for side in box), out, parameter)
            for name, writes in traced.items()
            for box, out, parameter in writes or ()
        ]
        whole = [name for name, writes in traced.items() if writes is None]
        self.touched = was_touched or bool(whole)
        return Plan(forms, slices, whole)

    def load(self) -> None:
        plan, staging, relay = self.plan, self._staging, self._info.relay
        self.is_loading = True
        was_touched, self.touched = self.touched, True
        try:
            if staging:
                staging.write_slices()
            else:
                read_slices(self._ref, plan.forms, plan.slices, self._info)
        except Error as error:
            self.touched = was_touched or error.out_touched
            raise
        compat.mark_loaded(self._model, (each.parameter for each in plan.slices))
        if plan.whole:
            device = self._receiver.device
            weights = (
                staging.whole(device)
                if staging
                else read_whole(self._ref, plan.forms, plan.whole, device, relay)
            )
            with self._coverage or contextlib.nullcontext():
                reported = (self._load_weights or self._model.load_weights)(weights)
            if self._coverage is not None:
                self._coverage.add_reported(reported or ())
            self._check_coverage()

    def finish(self) -> None:
        compat.mark_kept(self._model, self.plan.gaps)
        compat.finish_reload(self._model, self._receiver.model_config, self._receiver.device)

    def _check_coverage(self) -> None:
        if self._coverage is not None:
            self.plan.gaps = self._coverage.gaps()
            self._require_filled(self.plan)

    def _require_filled(self, plan: Plan) -> None:
        gaps = (item for item in plan.gaps.items() if not self._is_optional(item[0]))
        if problems := [f"{name} gets {gap}" for name, gap in gaps]:
            raise MismatchError(f"it leaves parameters out: {listed(problems)}")

    def _is_optional(self, parameter: str) -> bool:
        if (spared := self._receiver.spared) is not None and parameter not in spared:
            return False  # It may hold a mix.
        config = self._receiver.model_config
        kept: Sequence[str] = getattr(config, "sleep_preserve_parameter_names", None) or ()
        patterns = (*self._info.optional, *kept)
        matches = any(fnmatch.fnmatchcase(parameter, each) for each in patterns)
        return matches and not compat.is_zeroed(self._model, parameter)
