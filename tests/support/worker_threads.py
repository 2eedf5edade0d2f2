"""Workers as threads of the test's process, joined by real Gloo on loopback."""

import contextvars
from concurrent.futures import ThreadPoolExecutor

from netkiln.training.parallel.group import Group, torch_distributed
from netkiln.training.parallel.settings import Joined


def outcomes(size, work, *, timeout=120, **settings):
    """What `work(rank, parallel)` returns or raises on each worker."""
    store = torch_distributed().HashStore()

    def run(rank):
        group = Group(store, rank, size, timeout, "127.0.0.1")
        return work(rank, Joined(group=group, **settings))

    with ThreadPoolExecutor(size) as pool:
        jobs = [pool.submit(contextvars.copy_context().run, run, rank) for rank in range(size)]
    return [job.exception() or job.result() for job in jobs]


def together(size, work, **settings):
    results = outcomes(size, work, **settings)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


def fit_all(trainers, arguments, **settings):
    """`arguments` are those of `fit`: one dict for all workers, or a list with one for each."""
    each = arguments if isinstance(arguments, list) else [arguments] * len(trainers)
    return together(
        len(trainers),
        lambda rank, parallel: trainers[rank].fit(**each[rank], parallel=parallel),
        **settings,
    )
