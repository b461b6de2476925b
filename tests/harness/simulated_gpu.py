"""A GPU and NCCL, played on a CPU as strictly as CUDA's documentation allows.

- The training thread's operations on the device's tensors are only queued. Until a thread has run them, their results
  hold garbage.
- A collective whose peer is gone spins until it is aborted, and then leaves garbage in its output.
- While the stream has work, pinning and resizing memory block. So does any other thread's launch, allocation or copy,
  except a plain copy into pinned memory on a side stream. That one waits while the training thread is in a copy.
- A call from another thread breaks a graph's capture, and every call raises once the context is broken.
"""

import functools
import os
import signal
import sys
import threading
import time
from collections import deque
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_resilience._compat import torch_private
from lightning_resilience.watch import device_queue

aten = torch.ops.aten
_LAG = 0.05  # for which the stream sits on its work, unless somebody waits for it
_READS_DATA = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
_local = threading.local()


class Stream:
    def __init__(self):
        self.work, self.changed = deque(), threading.Condition()
        self.queued = self.done = self.waiters = self.collectives = 0
        #: How often the training thread has left the device with nothing to do.
        self.drains = 0
        self.has_model = self.is_broken = self.has_failed = False
        self.in_copy = self.is_capturing = self.capture_is_broken = False
        self.aborted = threading.Event()
        self.on_collective = lambda: None
        threading.Thread(target=self._run, daemon=True).start()

    def put(self, action):
        with self.changed:
            self.work.append(action)
            self.queued += 1
            self.changed.notify_all()

    def wait(self, position=None):
        self.check(waits=True)
        with self.changed:
            position = self.queued if position is None else position
            self.drains += is_training() and position == self.queued
            self.waiters += 1
            self.changed.notify_all()
            try:
                # As in native code, no signal handler runs before the wait is over.
                with _signals_deferred():
                    self.changed.wait_for(lambda: self.done >= position)
            finally:
                self.waiters -= 1

    def check(self, waits=False):
        if self.is_broken:
            raise RuntimeError("CUDA error: device-side assert triggered")
        if self.is_capturing and (waits or not is_training()):
            self.capture_is_broken = True
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    def query(self):
        self.check(waits=True)
        return self.done == self.queued

    def record_event(self, event=None):
        self.check()
        event = event or Event()
        event.position = self.queued
        if event.is_timed:
            self.put(lambda: setattr(event, "time", time.perf_counter()))
            event.position += 1
        return event

    def _run(self):
        while True:
            with self.changed:
                if not self.work:
                    self.changed.wait_for(lambda: self.work)
                    self.changed.wait_for(lambda: self.waiters, _LAG)
                action = self.work.popleft()
            try:
                with torch._C._AutoDispatchBelowADInplaceOrView():
                    action()
            except BaseException:
                sys.excepthook(*sys.exc_info())
                os._exit(99)
            with self.changed:
                self.done += 1
                self.changed.notify_all()


class Event:
    def __init__(self, enable_timing=False):
        self.is_timed = enable_timing

    def query(self):
        stream.check(waits=True)
        return stream.done >= self.position

    def synchronize(self):
        stream.wait(self.position)

    def elapsed_time(self, end):
        return 1000 * (end.time - self.time)


class CUDAGraph:
    def capture_begin(self):
        stream.is_capturing = True

    def capture_end(self):
        stream.is_capturing = False
        if stream.capture_is_broken:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")


class Backend:
    """What torch's `ProcessGroupNCCL` offers."""

    def abort(self):
        print("the communicator is aborted", flush=True)
        stream.aborted.set()

    def get_error(self):
        return SimpleNamespace(name="COMM_ERROR" if stream.has_failed else "SUCCESS")


def stick(until=None):
    """Queue a kernel that does not end."""
    stream.put((until or threading.Event()).wait)


def break_context():
    stream.is_broken = True
    if dist.is_initialized() and os.environ.get("TORCH_NCCL_RETHROW_CUDA_ERRORS") != "0":
        os.abort()  # as NCCL's watchdog does
    stream.check()


def is_training():
    return threading.current_thread() is threading.main_thread()


@contextmanager
def _signals_deferred():

    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGURG, signal.SIGTERM})
    try:
        yield
    finally:
        stream.changed.release()  # a handler may never return
        try:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        finally:
            stream.changed.acquire()


def place_of(tensor):
    """ "device", "host", "pinned", or None for a tensor that becomes the device's when the device writes to it."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) or hasattr(tensor, "_is_flat_param")
    return getattr(tensor.untyped_storage(), "place", None) if is_plain else None


def put_on(place, values):
    for tensor in _tensors(values):
        getattr(tensor, "_local_tensor", tensor).untyped_storage().place = place
    return values


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _each(change, values):
    return tree_map_only(torch.Tensor, change, values)


def _fill_with_garbage(values):
    for tensor in _tensors(values):
        tensor.fill_(float("nan") if tensor.is_floating_point() else 77)
    return values


def _copy(targets, sources):
    for target, source in zip(_tensors(targets), _tensors(sources), strict=True):
        target.copy_(source)


def _as_launched(values):
    """A launch takes the host's values, and the device's addresses."""
    return _each(lambda tensor: tensor.detach() if place_of(tensor) in ("device", "pinned") else tensor.clone(), values)


def _blocking_copy():
    stream.in_copy = stream.in_copy or is_training()
    try:
        stream.wait()
    finally:
        stream.in_copy = stream.in_copy and not is_training()


class Device(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if FakeTensor in types:
            return func(*args, **kwargs)
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented
        if kwargs.get("pin_memory"):
            stream.wait()
            return put_on("pinned", func(*args, **kwargs | {"pin_memory": False}))
        if func.namespace == "c10d":
            return _queue_collective(func, args)
        places = [place_of(tensor) for tensor in _tensors((args, kwargs))]
        if "device" not in places or func.is_view or func.overloadpacket in (aten.set_, aten._unsafe_view):
            return func(*args, **kwargs)
        stream.check()
        if func.overloadpacket in (aten._to_copy, aten.empty_like) and kwargs.get("device"):
            if func.overloadpacket is aten._to_copy:
                _blocking_copy()
            return put_on("host", func(*args, **kwargs))
        written = [
            args[index] if index < len(args) else kwargs.get(argument.name)
            for index, argument in enumerate(func._schema.arguments)
            if argument.alias_info and argument.alias_info.is_write
        ]
        targets = {place_of(tensor) for tensor in _tensors(written)}
        is_plain_copy = func is aten.copy_.default and targets == {"pinned"} and args[1].is_contiguous()
        if is_plain_copy and getattr(_local, "on_side_stream", False):
            while stream.in_copy:
                time.sleep(0.01)
            return func(*args, **kwargs)
        reads_indices = func is aten.copy_.default and targets == {None} and args[0].dtype is torch.int32  # as DDP does
        to_host = reads_indices or bool(targets & {"host", "pinned"})
        if not to_host:
            put_on("device", written)
        is_launch = (is_plain_copy and args[2:] == (True,)) or not (to_host or set(func.tags) & set(_READS_DATA))
        if is_launch and is_training() and "c10d" not in func.namespace:
            return _queue(func, args, kwargs, written)
        _blocking_copy()
        result = func(*args, **kwargs)
        return result if to_host else put_on("device", result)


def _queue(func, args, kwargs, written):
    if stream.aborted.is_set() and written and any(isinstance(w, torch.nn.Parameter) for w in _tensors(written)):
        print("a weight is updated after the abort", flush=True)
    # A run on stand-ins gives the results' shapes, and draws the random numbers now, as a launch does.
    stand_in = _each(lambda tensor: torch.zeros_like(tensor) if place_of(tensor) else tensor.clone(), (args, kwargs))
    try:
        results = func(*stand_in[0], **stand_in[1])
    except RuntimeError:  # a division by zero
        results = func(*_each(torch.ones_like, args), **_each(torch.ones_like, kwargs))
    launched, options = _as_launched((args, kwargs))
    is_random = torch.Tag.nondeterministic_seeded in func.tags
    if written:
        stream.put(lambda: _copy(launched[0], results) if is_random else func(*launched, **options))
        return None if not func._schema.returns else written[0] if len(written) == 1 else tuple(written)
    if not is_random:
        targets = _each(torch.Tensor.detach, _fill_with_garbage(results))
        stream.put(lambda: _copy(targets, func(*launched, **options)))
    return put_on("device", results)


def _queue_collective(func, args):
    stream.check()
    if stream.aborted.is_set():
        raise RuntimeError("NCCL communicator was aborted")
    stream.collectives += 1
    if not stream.has_model:  # DDP's set-up reads the results in native code
        return func(*args)
    launched = _as_launched((put_on("device", args[0]), *args[1:]))

    def communicate(copies, done):
        try:
            with torch._C._DisableTorchDispatch():
                result = func(*copies)
            dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
            done.set()
        except RuntimeError:
            stream.has_failed = True

    def kernel():
        copies, done = _each(torch.clone, launched), threading.Event()
        _start(threading.Thread(target=communicate, args=(copies, done), daemon=True))
        while not done.wait(0.005):
            if stream.aborted.is_set():
                return _fill_with_garbage(launched[0])
        _copy(launched[0], copies[0])

    if func is torch.ops.c10d.allreduce_.default and torch._C._current_graph_task_id() != -1:
        # DDP's run on a stream of their own, for which the training stream waits as the backward pass ends.
        torch.autograd.Variable._execution_engine.queue_callback(lambda: stream.put(kernel))
    else:
        stream.put(kernel)
        stream.on_collective()
    if func is torch.ops.c10d.barrier.default:
        stream.wait()
    (future := torch.futures.Future()).set_result(_tensors(args[0]))
    work = _create_work_from_future(future).boxed()
    return (args[0], work) if len(func._schema.returns) == 2 else work


@contextmanager
def _side_stream(_):
    _local.on_side_stream = True
    try:
        yield
    finally:
        _local.on_side_stream = False


class _TorchWithCuda:
    cuda = SimpleNamespace(
        Event=Event,
        CUDAGraph=CUDAGraph,
        Stream=lambda _: object(),
        current_stream=lambda _: stream,
        default_stream=lambda _: stream,
        stream=_side_stream,
        device=nullcontext,
        is_initialized=lambda: True,
    )

    def __getattr__(self, name):
        return getattr(torch, name)


class OnDevice(pl.Callback):
    """Counts the model as moved to the device."""

    def on_fit_start(self, trainer, model):
        put_on("device", [*model.parameters(), *model.buffers()])
        stream.has_model = True

    def setup(self, trainer, model, stage):
        stream.has_model = False


def _before(owner, name, action):
    original = getattr(owner, name)

    def wrapper(first, *args, **kwargs):
        action(first)
        return original(first, *args, **kwargs)

    setattr(owner, name, wrapper)


def _refuse_numpy(tensor):
    if place_of(tensor) == "device":
        raise TypeError("can't convert cuda:0 device type tensor to numpy")


def _start_on_device(thread):
    run = thread.run

    def run_on_device():
        with Device():
            run()

    thread.run = run_on_device
    _start(thread)


def _is_device_storage(storage):
    return getattr(storage, "place", None) == "device"


@functools.cache
def install():
    global stream
    stream = Stream()
    queues = device_queue
    queues.torch, queues.queue_of = _TorchWithCuda(), queues.CudaQueue
    queues.CudaQueue.holds = lambda _, tensor: place_of(tensor) == "device"
    torch_private.nccl_backends = lambda: [Backend()] * dist.is_initialized()
    dist.ProcessGroup._get_sequence_number_for_group = lambda _: stream.collectives  # NCCL counts as it queues
    os.environ["TORCH_FR_BUFFER_SIZE"] = "0"  # gloo's records would tell how far the device is
    torch.Tensor.cpu = lambda tensor: tensor.to("cpu", copy=place_of(tensor) == "device")
    torch.Tensor.is_cpu = property(lambda tensor: place_of(tensor) != "device")
    _before(torch.Tensor, "numpy", _refuse_numpy)
    _before(torch.Tensor, "tolist", lambda tensor: place_of(tensor) == "device" and _blocking_copy())
    _before(torch.UntypedStorage, "resize_", lambda storage: _is_device_storage(storage) and stream.wait())
    _before(torch.serialization, "location_tag", lambda storage: _is_device_storage(storage) and _blocking_copy())
    threading.Thread.start = _start_on_device
    Device().__enter__()


stream, _start = None, threading.Thread.start
