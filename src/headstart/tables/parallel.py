"""Running an ensemble's training tasks on all cores, with results that do not depend on them."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

Task = TypeVar("Task")
Result = TypeVar("Result")

# Threads would wait for the interpreter lock, so the workers are processes, which take about a
# second to start and then stay alive. They are started once the work that this process has been
# given, counted in floating-point operations, would have paid for that.
_STARTUP_FLOPS = 4e10
# Less work than this is done sooner than it is sent to a worker.
_MIN_PARALLEL_FLOPS = 1e9

_total_flops = 0.0


@cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


class _SingleThreadedBlas:
    """A context in which BLAS has one thread, since its rounding depends on the thread count.

    The limit is global, so it lasts from the first entry, on any thread, until the last exit.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._depth = 0
        self._limiter: Any = None

    def __enter__(self) -> None:
        with self._lock:
            if not self._depth:
                self._limiter = _get_blas_controller().limit(limits=1)
            self._depth += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._depth -= 1
            if not self._depth:
                self._limiter.restore_original_limits()

    def get_original_thread_count(self) -> int | None:
        """Return the number of threads outside the context, or None if BLAS does not tell."""
        with self:
            return self._limiter.get_original_num_threads().get("blas")


_SINGLE_THREADED_BLAS = _SingleThreadedBlas()


def limit_blas_threads(is_ensemble: bool) -> AbstractContextManager[None]:
    """Return a context that makes an ensemble reproducible. A single network uses all threads."""
    return _SINGLE_THREADED_BLAS if is_ensemble else nullcontext()


def count_workers() -> int:
    """Return the number of BLAS threads, so that `OMP_NUM_THREADS` and the like limit workers."""
    from joblib import cpu_count

    return min(_SINGLE_THREADED_BLAS.get_original_thread_count() or cpu_count(), cpu_count())


def run_tasks(
    function: Callable[[Task], Result], tasks: Sequence[Task], flops: float
) -> Iterator[Result]:
    """Yield `function(task)` for each task, in order. Each runs on one BLAS thread.

    Args:
        function: A module-level function. It must not modify its task.
        tasks: Picklable arguments. Workers share their large arrays by memory mapping.
        flops: An estimate of the total work.
    """
    global _total_flops
    worker_count = 1
    if flops >= _MIN_PARALLEL_FLOPS:
        _total_flops += flops
        if _total_flops >= _STARTUP_FLOPS:
            worker_count = min(count_workers(), len(tasks))
    if worker_count == 1:
        yield from (_run_on_one_thread(function, task) for task in tasks)
        return
    from joblib import Parallel, delayed

    parallel = Parallel(worker_count, return_as="generator", batch_size=1)
    yield from parallel(delayed(_run_on_one_thread)(function, task) for task in tasks)


def _run_on_one_thread(function: Callable[[Task], Result], task: Task) -> Result:
    with _SINGLE_THREADED_BLAS:
        return function(task)
