"""Lets ops run as usual, once, and writes them on a tape along with whatever a replay would get wrong."""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from hpex_hidet._ops._core import capture
from hpex_hidet._runtime import card
from hpex_hidet.hpu.graphs import _hazards, _randomness, _tracing
from hpex_hidet.hpu.graphs._tape import Layout, Ref, Slot, Step, is_plain, leaves, storage_key

_aten = torch.ops.aten
IN_BACKWARD = "it runs a backward pass"
UNSEEN_WRITE = "a tensor is filled by code that is not a torch op"
_recordings, _stance, _stance_lock = 0, ExitStack(), threading.Lock()


@contextmanager
def _compiler_off() -> Iterator[None]:
    """Compiled kernels are not ops, and a function that dynamo meets under a tape would never be compiled again."""
    global _recordings
    with _stance_lock:
        if not _recordings:  # the stance is one for all threads
            _stance.enter_context(torch.compiler.set_stance("force_eager"))
        _recordings += 1
    try:
        yield
    finally:
        with _stance_lock:
            _recordings -= 1
            if not _recordings:
                _stance.close()


class Recorder:
    """With `undoes`, the tensors that existed before, and the random generators, are put back as they were."""

    def __init__(self, *, undoes: bool = False) -> None:
        self.steps: list[Step] = []
        self.slots: dict[int, Slot] = {}
        self.outsiders: list[tuple[weakref.ref[Tensor], Slot, int]] = []
        """The tensor through which each outside storage was first met, and its address then."""
        self.frozen: list[str] = []
        """Reasons why a replay may differ from running the code again."""
        self.fatal: list[str] = []
        """Reasons why there can be no replay at all."""
        self.needs_python: list[str] = []
        """What is right only in a graph whose caller takes charge of it, and not in one that stands for a call."""
        self.needs_host: list[str] = []
        """Reasons why the tape cannot become a CUDA graph."""
        self.optimizers: list[Optimizer] = []
        self._originals: list[tuple[UntypedStorage, UntypedStorage]] | None = [] if undoes else None
        self._random_state = _randomness.TorchState()
        self._card, self._graph_task = card.device(), torch._C._current_graph_task_id()

    @contextmanager
    def recording(self, *, raises_refusals: bool = False) -> Iterator[None]:
        torch_state = self._random_state
        torch.clear_autocast_cache()  # a weight that was cast earlier would never be cast again
        try:
            with _compiler_off(), self._watching_optimizers():
                python_state = _randomness.python_state()
                with _Functions(self), _Ops(self, raises_refusals):
                    yield
            self._check_random_state()
            if python_state != _randomness.python_state():
                self.frozen.append("it draws from Python's or NumPy's random generator")
        finally:
            torch.clear_autocast_cache()
            if self._originals is not None:
                torch_state.restore()
                while self._originals:
                    storage, original = self._originals.pop()
                    storage[: original.nbytes()].copy_(original)

    def is_current(self) -> bool:
        return isinstance(mode := capture.current_tape(), _Ops) and mode.recorder is self

    @contextmanager
    def _watching_optimizers(self) -> Iterator[None]:
        sizes: dict[Optimizer, int] = {}

        def before(optimizer: Optimizer, *_: object) -> None:
            if self.is_current():
                sizes[optimizer] = sum(map(len, optimizer.state.values()))
                self.optimizers.append(optimizer)
                self.needs_python.append("it steps an optimizer")

        def after(optimizer: Optimizer, *_: object) -> None:
            if optimizer in sizes and sizes[optimizer] != sum(map(len, optimizer.state.values())):
                states = leaves(Tensor, [list(state.values()) for state in optimizer.state.values()])
                if not all(self._slot(tensor).held is not None for tensor in filter(is_plain, states)):
                    self.frozen.append(f"it takes {type(optimizer).__name__}'s first step, which resets its state")

        with ExitStack() as hooks:
            hooks.enter_context(register_optimizer_step_pre_hook(before))
            hooks.enter_context(register_optimizer_step_post_hook(after))
            yield

    def _slot(self, tensor: Tensor) -> Slot:
        if (key := storage_key(tensor)) not in self.slots:
            with torch._C.DisableTorchFunction():
                self.slots[key] = Slot(tensor, is_outside=True, varies=True)
                self.outsiders.append((weakref.ref(tensor), self.slots[key], tensor.data_ptr()))
        return self.slots[key]

    def ref(self, tensor: Tensor) -> Ref:
        return Ref(self._slot(tensor), Layout.of(tensor))

    def _described(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.ref(value)
        return [self._described(item) for item in value] if isinstance(value, list | tuple) else value

    def _new_slots(self, result: Any, varies: bool) -> Any:
        if isinstance(result, list | tuple):
            return [self._new_slots(item, varies) for item in result]
        if not isinstance(result, Tensor) or storage_key(result) in self.slots:
            return None
        return self.slots.setdefault(storage_key(result), Slot(result, is_outside=False, varies=varies))

    def _check_random_state(self) -> None:
        if self._random_state != _randomness.TorchState():
            self.frozen.append("it sets the random generator's state, as seeding and checkpointed dropout do")

    def _prepare_write(self, slot: Slot) -> None:
        if self._originals is not None and slot.held is not None and not slot.is_written:
            self._originals.append((slot.held, slot.held.clone()))
        slot.is_written, slot.is_blank = True, False

    def _all_are_plain(self, op: OpOverload, values: Any) -> bool:
        if odd := [tensor for tensor in leaves(Tensor, values) if not is_plain(tensor)]:
            self.fatal.append(f"{op} meets a {type(odd[0]).__name__} that is not a plain dense tensor")
        return not odd

    def note_python_read(self, tensors: Sequence[Tensor], reason: str, *, may_write: bool = False) -> None:
        if any(may_write or not is_plain(tensor) or self._slot(tensor).varies for tensor in tensors):
            self.frozen.append(reason)

    def _record_constant(self, tensor: Tensor) -> None:
        """Each replay gets a copy, or updates in place would pile up."""
        self.slots.pop(storage_key(tensor), None)
        slot, original = self._new_slots(tensor, varies=False), tensor.untyped_storage().clone()
        flat = Layout.flat(original, tensor.dtype).over(original)
        self.steps.append(Step(_aten.clone.default, (flat,), {}, slot, gives_storage=True))

    def run(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _hazards.is_bookkeeping(op) or not self._all_are_plain(op, (args, *kwargs.values())):
            return op(*args, **kwargs)
        if op is _aten.lift_fresh.default:  # `torch.tensor` shows its result in this way
            self._record_constant(args[0])
            return op(*args)

        arguments = _hazards.named(op, args, kwargs)
        step = Step(op, tuple(self._described(args)), {name: self._described(value) for name, value in kwargs.items()})
        written = [(tensor, self.ref(tensor)) for tensor in _hazards.written(op, arguments)]
        if torch.Tag.inplace_view in op.tags and "resize" not in _hazards.name_of(op):
            written = []
        for _, ref in written:
            self._prepare_write(ref.slot)
        if is_random := _hazards.is_random(op, arguments):
            self._check_random_state()

        result = op(*args, **kwargs)

        if is_random:
            self._random_state = _randomness.TorchState()
        if self._all_are_plain(op, result):
            self._record(step, arguments, written, result, is_random)
        return result

    def _record(
        self, step: Step, arguments: _hazards.Arguments, written: list[tuple[Tensor, Ref]], result: Any, is_random: bool
    ) -> None:
        op = step.op
        read = [] if _hazards.reads_only_shapes(op) else [ref.slot for ref in step.operands()]
        varies = is_random or any(slot.varies for slot in read)
        results = self._new_slots(result, varies)
        made: list[Slot] = list(leaves(Slot, results))
        for _, ref in written:
            ref.slot.varies |= varies
        for slot in made:
            slot.is_blank = _hazards.only_allocates(op) and 0 not in slot.layout.size

        if op.namespace in ("c10d", "_c10d_functional"):
            self.fatal.append(f"it calls the collective {op}")
        if varies and any(True for _ in leaves(bool | int | float | complex, result)):
            self.frozen.append("it reads a tensor's value in Python, as item(), bool() and `if tensor` do")
        if not (made or written or result is None):
            return  # a view, or a number
        if any(slot.is_blank for slot in read):
            self.frozen.append(UNSEEN_WRITE)
        if not varies and op is _aten._to_copy.default and read[0].device != made[0].device:
            self._record_constant(result)
            return
        if is_dynamic := varies and _hazards.has_dynamic_shape(op, arguments):
            self.needs_python.append(f"the shape that {op} returns depends on a tensor's values")
        if arguments.get("generator") is not None:
            self.needs_python.append("it draws from a torch.Generator of its own")
        if torch._C._current_graph_task_id() != self._graph_task:
            self.needs_python.append(IN_BACKWARD)
        self._check_for_cuda(op, arguments, [*read, *made], varies)

        resized = {ref for tensor, ref in written if Layout.of(tensor) != ref.layout}
        args, kwargs = _marked(step.args, resized), {name: _marked(v, resized) for name, v in step.kwargs.items()}
        checks_shapes = is_dynamic or op.namespace not in ("aten", "hpex_hidet")
        changed = tuple(ref.slot for _, ref in written)
        self.steps.append(Step(op, tuple(args), kwargs, results, torch.is_grad_enabled(), checks_shapes, changed))

    def _check_for_cuda(self, op: OpOverload, arguments: _hazards.Arguments, slots: list[Slot], varies: bool) -> None:
        away = [slot for slot in slots if slot.device != self._card]
        if not away or len(away) < len(slots):
            if _hazards.waits_for_the_gpu(op, arguments) or arguments.get("generator") is not None:
                self.needs_host.append(f"{op} needs the host")
            # A constant number is passed by value. Attention keeps its seed on the host only outside a CUDA graph.
            away = [] if "attention" in op.name() else [slot for slot in away if slot.varies or slot.layout.size]
        elif not varies:
            away = []
        if away:
            self.needs_host.append(f"{op} uses a tensor on {away[0].device}")


def _marked(value: Any, resized: set[Ref]) -> Any:
    if resized and isinstance(value, list | tuple):
        return [_marked(item, resized) for item in value]
    return Ref(value.slot, value.layout, is_resized=True) if isinstance(value, Ref) and value in resized else value


class _Ops(capture.Tape):
    """Autograd carries it to its own threads."""

    supports_higher_order_operators = True

    def __init__(self, recorder: Recorder, raises_refusals: bool) -> None:
        super().__init__()
        self.recorder, self._raises_refusals = recorder, raises_refusals

    def refuse(self, message: str) -> None:
        if self._raises_refusals:
            raise RuntimeError(message)
        self.recorder.fatal.append(message)

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, OpOverload):
            self.recorder.fatal.append(f"it calls the higher-order op {op}")
        if self.is_paused or not isinstance(op, OpOverload):
            return op(*args, **kwargs)
        with torch._C.DisableTorchFunction(), _tracing.paused():  # a replay runs an op's own Python again
            if not _hazards.is_composite(op):
                return self.recorder.run(op, args, kwargs)
            with self:
                return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


class _Functions(TorchFunctionMode):
    """Sees what reaches no op, such as `tolist()`."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        tensors, reason = _hazards.read_by_python(name, args)
        self._recorder.note_python_read(tensors, reason, may_write=name in ("data_ptr", "__dlpack__"))
        if name in ("register_hook", "retain_grad"):
            self._recorder.needs_python.append(f"it calls Tensor.{name}()")
        if name == "__get__" and getattr(func, "__self__", None) is Tensor.grad:
            self._recorder.needs_python.append("it reads a tensor's grad")
        if func is Tensor.backward and args[0].requires_grad:
            with self:  # torch has turned this mode off, and a Function's `backward` is Python too
                root = torch.autograd.graph.get_gradient_edge(args[0])
                return torch.autograd.backward([root], [kwargs.pop("gradient")], **kwargs)
        return func(*args, **kwargs)
