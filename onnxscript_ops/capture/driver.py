"""Traces a model again and again, until nothing in the program rests on a guess."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import gc
import linecache
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.export import ExportedProgram

from onnxscript_ops import errors, origin, torch_compat
from onnxscript_ops.capture import (
    comparison,
    control_flow,
    divergence,
    failures,
    overrides,
    quantized,
    reference,
)
from onnxscript_ops.capture.control_flow import tables
from onnxscript_ops.capture.control_flow.conversion import Conversion, TracingFault
from onnxscript_ops.capture.control_flow.long_loops import LongLoops
from onnxscript_ops.capture.effects import events, journal
from onnxscript_ops.capture.effects.snapshot import Snapshot
from onnxscript_ops.capture.inputs import Example
from onnxscript_ops.capture.monitor import Monitor
from onnxscript_ops.capture.overrides import arrays, caught_errors, derivatives, draws, objects
from onnxscript_ops.capture.overrides.wrapping import forward_inside
from onnxscript_ops.capture.state import State, discovery, lasting, probes
from onnxscript_ops.capture.state.review import Review
from onnxscript_ops.capture.tracer import session
from onnxscript_ops.capture.tracer.recording import Restart, Unconvertible
from onnxscript_ops.errors import ExportError
from onnxscript_ops.torch_compat import Args, Keywords, pytree, symbols
from onnxscript_ops.torch_compat.redirection import replaced

#: A key of the `meta` of a program's module: for each source line, why its guards became checks.
REASONS = "onnxscript_ops_reasons"
#: After a failure that names no site, the sites used last are abandoned one by one, up to this
#: many, and then all of them.
_MOST_SUSPECTS = 6


@dataclasses.dataclass
class Captured:
    program: ExportedProgram
    state: State | None


@contextlib.contextmanager
def paused_collector() -> Iterator[None]:
    """Pause the garbage collector.

    Tracing makes many objects and frees few, so collecting is time lost.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def capture(
    model: torch.nn.Module,
    example: Example,
    *,
    state: bool | None = None,
    compare: bool = True,
    judge_of_loops: Callable[[ExportedProgram], bool] | None = None,
) -> Captured:
    """Capture a model. `state` and `compare` are those of `export`.

    Without `judge_of_loops`, every loop of known length is unrolled.
    """
    linecache.checkcache()  # a module may have been edited and loaded again
    with (
        objects.closing_inputs(model, example.given) as counters,
        _mode_of_weights(model),
    ):
        driver = _Driver(model, example, counters, state)
        try:
            if compare:
                driver.run_model(with_gradients=False)
            program = driver.with_long_loops(judge_of_loops) if judge_of_loops else None
            return Captured(program or driver.settled(), driver.state)
        except ExportError as error:
            raise failures.located(error) from error.__cause__
        except Exception as error:
            raise failures.explained(error, driver.plan.reasons) from error


class _Driver:
    def __init__(
        self, model: torch.nn.Module, example: Example, counters: set[Any], state: bool | None
    ) -> None:
        self.model, self.example, self.counters = model, example, counters
        self.plan = Conversion()
        self.long_loops: LongLoops | None = None
        self.state = State(model) if state else None
        self.minds_state = state is not False
        self.reference: reference.Reference | None = None
        self._traces_gradients = torch.is_grad_enabled()
        self._has_tried_gradients = not self._traces_gradients
        #: The writes that the last trace has left behind.
        self._writes: list[lasting.Write] = []
        #: While this is not empty, traces are of a later call, with a probe for each of these
        #: writes.
        self._probed: list[lasting.Write] = []
        self._answers = probes.Answers()
        #: The lines on which the last trace has drawn from a generator of Python's or NumPy's.
        self._draws: list[tuple[str, int] | None] = []

    def run_model(self, with_gradients: bool) -> None:
        """Run the model for real, before any trace, so that its caches hold real tensors."""
        tensors = (
            *self.model.parameters(),
            *self.model.buffers(),
            *pytree.tree_leaves(self.example.opened),
        )
        if any(isinstance(x, torch.Tensor) and _has_no_data(x) for x in tensors):
            return _warn_not_compared("its tensors have no data")
        self._caller = reference.Caller(self.model, self.example, with_gradients)
        try:
            self.reference = self._caller.on_example(count=1 + self.minds_state)
        except journal.UsedUp as generator:
            path, line = generator.args
            what = f"it reads from the generator `{path}`, and that cannot be undone"
            raise failures.refusal(line, what, "keep a list and a position in its place") from None
        if self._caller.unseeded_draw is not None:
            raise draws.refusal(self._caller.unseeded_draw)
        if "grad" in str(self.reference.error):
            self._tries_gradients()

    def _tries_gradients(self) -> bool:
        """Run the model again with gradients, which cost memory. False if that was tried."""
        if self._has_tried_gradients:
            return False
        self._has_tried_gradients = True
        self.run_model(with_gradients=True)
        return True

    def with_long_loops(
        self, may_stay: Callable[[ExportedProgram], bool]
    ) -> ExportedProgram | None:
        """The program with its long loops kept, or None if they must be unrolled after all."""
        self.long_loops = loops = LongLoops()
        try:
            program = self.settled()
            if not loops.are_kept or may_stay(program):
                return program
        except Exception:
            if not loops.heads:
                raise
        self.long_loops, self.plan = None, Conversion()
        return None

    def settled(self) -> ExportedProgram:
        first_error: Exception | None = None
        failures_so_far = 0
        while True:
            if self.long_loops and self.long_loops.are_kept and self.plan.abandoned:
                raise ExportError("a branch or a loop was given up beside a long loop")
            try:
                return self._reviewed(self._traced())
            except probes.Read:
                raise
            except Unconvertible as refusal:
                if not self.plan.wants_more:
                    self.plan.abandon(refusal)
            except Restart:
                pass
            except (Exception, SystemExit) as error:
                if self.plan.wants_more or self._has_new_counters():
                    continue
                if isinstance(error, failures.FixedAxis) or hasattr(error, "is_final"):
                    raise
                if not self.plan.want_frames_of(error):
                    error = error if isinstance(error, Exception) else RuntimeError("it exits")
                    first_error, failures_so_far = first_error or error, failures_so_far + 1
                    count = 1 if failures_so_far <= _MOST_SUSPECTS else None
                    reason = f"the code after it then fails ({failures.summary(error)})"
                    if not self._abandons_last(count, reason):
                        raise first_error  # noqa: B904

    def _has_new_counters(self) -> bool:
        if has_new := self.example.make_dynamic(self.counters):
            self.plan = Conversion()
        return has_new

    def _abandons_last(self, count: int | None, reason: str) -> bool:
        used = [site for site in self.plan.used if site not in self.plan.abandoned]
        for site in set(used[-count:] if count else used):
            self.plan.abandon(Unconvertible(site, reason))
        return bool(used)

    def _traced(self) -> ExportedProgram:
        plan = self.plan
        with (
            self.state.carried() if self.state else contextlib.nullcontext(),
            self.example.for_export(self.model, self.state) as (args, kwargs, shapes),
            quantized.capturable(self.model) as model,
            torch.set_grad_enabled(self._traces_gradients),
            plan.attempt() as recording,
            overrides.adapted(model, plan.overrides),
            session.capturing(),
            control_flow.converted(plan),
            session.self_contained(recording),
            _called_through(model, self._call),
        ):
            options = {"strict": False, "prefer_deferred_runtime_asserts_over_guards": True}
            try:
                program = torch.export.export(model, args, kwargs, dynamic_shapes=shapes, **options)  # type: ignore[arg-type]
            except TracingFault as fault:
                raise fault.error from None
        if plan.wants_more:
            raise Restart
        meta = program.graph_module.meta
        meta[session.SELF_CONTAINED] = recording.ledger.in_bodies
        meta[REASONS] = {origin.place(*line): reason for line, reason in plan.reasons.items()}
        if env := torch_compat.fake_mode_of(program.graph).shape_env:
            symbols.declare_ours(program, env)
        return program

    def _call(self, model: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        """One call of the model inside a trace, with its hooks."""
        with (
            draws.uniform_draws(),
            draws.certain_draws(),
            probes.left_by_a_call(self._probed, self._answers),
            tables.exchanged(self.plan),
        ):
            return self._watched_call(model, args, kwargs)

    def _watched_call(self, model: torch.nn.Module, args: Args, kwargs: Keywords) -> Any:
        inputs = Snapshot([args, kwargs, self.example.given])
        snapshot = Snapshot([model, args, kwargs, self.example.given, torch.default_generator])
        self.plan.acting_lines = self._caller.acting_lines if self.reference else None
        self.plan.recording.weights = [*model.parameters(), *model.buffers()]
        monitor = Monitor(self.plan, snapshot)
        self.plan.recording.rules += (
            caught_errors.checking_caught_errors,
            draws.seeded_draws(self._caller.seeded if self.reference else None),
            arrays.holding_arrays_still(),
        )
        counting = self.long_loops.watching(self.plan) if self.long_loops else None
        with counting or contextlib.nullcontext(), monitor.watching():
            result = model._call_impl(*args, **kwargs)
            with events.paused():
                changes = snapshot.changes()
                self._draws = draws.frozen_draws(snapshot, changes)
                if self._probed and self._draws and self._probed[0].is_a_draw:
                    raise probes.Read(self._probed[0])
                if self._probed:
                    probes.refuse_probes_in(result)
                elif self.minds_state and not self.plan.wants_more:
                    self._writes = lasting.lasting_writes(
                        self.plan, snapshot, changes, inputs, result, self.reference
                    )
        return result

    def _reviewed(self, program: ExportedProgram) -> ExportedProgram:
        """Check the program's state and results. Raises Restart if the plan must change."""
        if self._probed:
            return program
        if self._has_new_counters():
            raise Restart
        with _final():
            if self.state is not None and discovery.has_grown(self.state, program):
                self.plan = Conversion()
                raise Restart
            self._check_state(program)
            self._compare(program)
        return program

    def _check_state(self, program: ExportedProgram) -> None:
        review = Review(self._writes, self.reference, self._trace_later)
        review.refuse_frozen_draws(self._draws)
        found = [] if self.state and self.state.held else review.by_the_second_call()
        found = found or review.by_the_traces()
        if found and all(write.site and write.site not in self.plan.abandoned for write in found):
            raise Unconvertible(found[0].site, f"later calls read `{found[0].path}`, which it sets")
        if not found and self.reference and self.minds_state and not self.state:
            found = review.by_other_inputs(program, self._caller)
        if found:
            raise lasting.refusal(found, is_carried=self.state is not None)

    def _trace_later(self, writes: list[lasting.Write], answers: probes.Answers) -> ExportedProgram:
        later = copy.copy(self)
        later.plan, later._probed, later._answers = copy.copy(self.plan), writes, answers
        return later.settled()

    def _compare(self, program: ExportedProgram) -> None:
        if (real := self.reference) is None:
            return
        inputs = pytree.tree_leaves(self.example.opened)
        carried = list(self.state.initial().values()) if self.state else []
        if real.error is not None:
            with contextlib.suppress(Exception):
                comparison.replay(program, [*inputs, *carried])
                real.error.add_note("The captured program does not.")
            if not hasattr(real.error, "__notes__") or isinstance(real.error, NotImplementedError):
                return _warn_not_compared(
                    f"on the example it raises {failures.summary(real.error)}"
                )
            found = (
                f"the model raises {failures.summary(real.error)}",
                failures.users_line(real.error),
            )
        elif (found := comparison.mismatch(program, real, inputs, carried)) is None:  # type: ignore[assignment]
            return
        if self._tries_gradients():
            self._prefer_inference(real)
            return self._compare(program)
        if found[0].startswith(comparison.SECOND_CALL) and self._writes:
            raise lasting.refusal(self._writes, is_carried=True)
        if self._abandons_last(None, "the graph would then differ from the model on the example"):
            raise Restart
        what = f"its captured program differs from its own run on the example: {found[0]}"
        way_out = (
            "look at or before that line for Python that acts otherwise on tensors without data, "
            "and write it with tensor operators. If the difference is meant, pass compare=False"
        )
        raise failures.refusal(self._divergence(program, inputs) or found[1], what, way_out)

    def _prefer_inference(self, inference: reference.Reference) -> None:
        """Trace without gradients from now on, if they change the results and are not used."""
        training = self.reference
        if derivatives.whole_forward in self.plan.overrides:
            return
        if training and training.calls and inference.calls:
            if comparison.difference(inference.calls[0], training.calls[0]):
                errors.warn(
                    "The model gives other results when gradients are enabled. The graph gives "
                    "those under torch.no_grad()."
                )
                self._traces_gradients = False
                self.run_model(with_gradients=False)
                raise Restart

    def _divergence(self, program: ExportedProgram, inputs: list[Any]) -> tuple[str, int] | None:
        sums, lines = divergence.Sums(), list[tuple[str, int]]()
        if self.state is None and self.reference and self.reference.error is None:
            with forward_inside(self.model, lambda: sums):
                self._caller.on_example(count=1)
            with contextlib.suppress(Exception):
                comparison.replay(program, inputs, sums.finder(lines))
        return lines[0] if lines else None


@contextlib.contextmanager
def _called_through(model: torch.nn.Module, call: Callable[..., Any]) -> Iterator[None]:
    """Route the model's next call through `call`, outside its hooks and unseen by the model."""

    def intercept(*args: Any, **kwargs: Any) -> Any:
        del vars(model)["_call_impl"]
        try:
            return call(model, args, kwargs)
        finally:
            vars(model)["_call_impl"] = intercept

    with replaced(model, "_call_impl", intercept):
        yield


@contextlib.contextmanager
def _final() -> Iterator[None]:
    """Mark the errors raised inside as final: no other plan would mend them."""
    try:
        yield
    except Exception as error:
        error.is_final = True  # type: ignore[attr-defined]
        raise


def _has_no_data(x: torch.Tensor) -> bool:
    return torch.nn.parameter.is_lazy(x) or torch_compat.is_fake(x)


def _warn_not_compared(reason: str) -> None:
    errors.warn(f"The graph was not compared with the model's own run: {reason}.")


def _mode_of_weights(model: torch.nn.Module) -> contextlib.AbstractContextManager[Any]:
    """Inference mode, if the weights were made in it, since only then can they be traced."""
    made_there = any(
        not _has_no_data(x) and x.is_inference() and x.requires_grad for x in model.parameters()
    )
    return torch.inference_mode() if made_there else contextlib.nullcontext()
