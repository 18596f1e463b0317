"""How many threads a fit uses, and what it leaves behind."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import thinwire
from thinwire import InputError
from thinwire._utils import jit

X = np.random.default_rng(0).normal(size=(30, 3))


def blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


@pytest.fixture
def two_blas_threads():
    """Set from threads that end, since threadpoolctl obeys no other thread while the one that set a limit lives."""

    def in_a_thread(work):
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(work).result()

    thinwire.fit([(X, X.sum(axis=1))], l2=0.1)  # loads every BLAS
    limit = in_a_thread(lambda: threadpool_limits(2, "blas"))
    yield
    in_a_thread(limit.restore_original_limits)


def test_a_fit_within_the_users_own_limit_keeps_blas_to_one_thread():
    during = set()
    with threadpool_limits(2, "blas"):
        thinwire.fit([(X, X.sum(axis=1))], l2=0.1, callback=lambda *_: during.update(blas_threads()))
        assert (during, max(blas_threads())) == ({1}, 2)


def test_overlapping_fits_leave_blas_as_they_found_it(two_blas_threads):
    first_began, second_began, first_ended, during = threading.Event(), threading.Event(), threading.Event(), set()

    def fit(began, awaited):
        def meet(*_):
            began.set()
            assert awaited.wait(120)
            during.update(blas_threads())

        thinwire.fit([(X, X.sum(axis=1))], l2=0.1, callback=meet)

    with ThreadPoolExecutor(2) as threads:
        before = blas_threads()
        first = threads.submit(fit, first_began, second_began)
        assert first_began.wait(120)
        second = threads.submit(fit, second_began, first_ended)
        first.result()
        first_ended.set()
        second.result()
        assert 2 in before and (during, blas_threads()) == ({1}, before)  # some libraries bring a BLAS without threads


@pytest.mark.parametrize(("given", "count"), [("", 3), (" ", 3), ("0", 3), ("5", 5)])
def test_threads_follow_the_affinity_unless_they_are_given(monkeypatch, given, count):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {2, 3, 7}, raising=False)
    monkeypatch.setattr(jit, "_thread_limit", 64)
    monkeypatch.setenv("THINWIRE_THREADS", given)
    assert jit.thread_count() == count


@pytest.mark.parametrize("given", ["many", "-1", "1.5"])
def test_other_counts_of_threads_are_refused(monkeypatch, given):
    monkeypatch.setenv("THINWIRE_THREADS", given)
    with pytest.raises(InputError, match="THINWIRE_THREADS"):
        thinwire.fit([(X, X.sum(axis=1))], l2=0.1)
