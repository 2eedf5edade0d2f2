"""Workers on one host sum through memory, and by TCP where they cannot."""

import copy
import os
from unittest import mock

import numpy as np
import pytest
from comparisons import assert_same_weights
from training_runs import DATA, new_trainer, state_of
from worker_threads import fit_all, together

import netkiln as nk
from netkiln.training.parallel import shared_memory
from netkiln.training.parallel.group import Group

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="only Linux shares memory")


def sums(size, length):
    """For each worker: whether it shared memory, and the totals of many sums in a row."""

    def work(rank, parallel):
        with parallel.group as group:
            repeated, totals = group.repeated_sum(length, "float64"), []
            for step in range(20):
                repeated.own[...] = np.arange(length) * step + 10**rank
                repeated.add()
                totals.append(repeated.total.copy())
            return repeated.own is not repeated.total, totals

    are_shared, totals = zip(*together(size, work))
    expected = np.outer(np.arange(20), np.arange(length)) * size + int("1" * size)
    np.testing.assert_array_equal(totals, [expected] * size)
    return are_shared


@pytest.mark.parametrize(("size", "length"), [(2, 1001), (3, 2), (4, 70)])
def test_every_worker_gets_each_total(size, length):
    assert sums(size, length) == (True,) * size


@pytest.mark.parametrize(
    ("owner", "name", "effect"),
    [
        (os, "memfd_create", PermissionError),
        (shared_memory.socket.socket, "connect", [None, ConnectionRefusedError]),
        (shared_memory, "_is_same_user", [True, False]),
    ],
    ids=["no memory", "another host", "another user"],
)
def test_all_sum_by_tcp_if_one_cannot_share(owner, name, effect):
    with mock.patch.object(owner, name, side_effect=effect):
        assert sums(3, 5) == (False,) * 3


@pytest.mark.parametrize("average_every", [None, 2])
def test_two_workers_get_the_same_bits_either_way(average_every, monkeypatch):
    trainer, ends = new_trainer(), []
    for shares in (True, False):
        monkeypatch.setattr(Group, "may_share_memory", shares)
        with nk.settings(engine="numpy"):
            workers = [copy.deepcopy(trainer) for _ in range(2)]
            fit_all(workers, DATA, average_every=average_every)
        ends.append(state_of(workers[1]))
    assert workers[1].steps > 1
    assert_same_weights(*ends)
