"""Several threads that take batches from one source."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

from netkiln import config
from netkiln.data.feed import Batch
from netkiln.support.interrupts import Hold


def share_out(
    batches: Iterable[Batch], consume: Callable[[Iterable[Batch]], None], workers: int, hold: Hold
) -> None:
    """After an error or Ctrl-C, each worker ends the batches that it holds, and takes no more."""
    source, taking, ended = iter(batches), threading.Lock(), threading.Event()

    def take() -> Batch | None:
        with taking:
            return None if ended.is_set() else next(source, None)

    def work() -> None:
        with config.settings(threads=1):  # the workers are the threads
            consume(iter(take, None))

    pool = ThreadPoolExecutor(workers, "netkiln-worker")
    try:
        with hold:
            jobs = [pool.submit(contextvars.copy_context().run, work) for _ in range(workers)]
        wait(jobs, return_when=FIRST_EXCEPTION)
    finally:
        with hold:
            ended.set()
            pool.shutdown()
    for job in jobs:
        job.result()
