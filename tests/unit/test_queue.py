"""The queue, the watchdog and the thread pool at moments that a real job reaches only by chance."""

import json
import signal
import threading
from unittest import mock

import pytest

import rankgroup as rg
from rankgroup import _thread_pool
from rankgroup._communicator import watchdog
from rankgroup._communicator.call_queue import CallQueue
from rankgroup._communicator.ranks import CommunicatorId
from rankgroup._locks import Doorbell

from ..internals import communicator_of


@pytest.fixture(autouse=True)
def _job():
    rg.init()
    yield
    rg.shutdown()


def test_each_part_of_an_id_gives_another_name():
    names = [CommunicatorId((0, 1), context).name("rg", epoch) for context in ("", "pair") for epoch in ("", "1")]
    assert names == ["rg", "rg-epoch1", "rg-pair", "rg-pair-epoch1"]


def test_a_call_gets_a_worker_when_the_previous_caller_is_slow_to_record_its_own():
    submit, ensure_worker = _thread_pool.submit, CallQueue.ensure_worker
    second_is_queued, first_has_returned, works = threading.Event(), threading.Event(), []
    second = threading.Thread(target=lambda: works.append(rg.all_reduce(2, async_op=True)))

    def submit_and_stall(task):
        future = submit(task)
        if threading.current_thread() is not second:
            future.result()
            second.start()
            second_is_queued.wait()
        return future

    def ensure_worker_late(queue):
        if threading.current_thread() is second:
            second_is_queued.set()
            first_has_returned.wait()
        ensure_worker(queue)

    with (
        mock.patch.object(_thread_pool, "submit", submit_and_stall),
        mock.patch.object(CallQueue, "ensure_worker", ensure_worker_late),
    ):
        assert rg.all_reduce(1, async_op=True).wait() == 1
        first_has_returned.set()
        second.join()
    assert works[0]._future.wait(10)
    assert works[0].wait() == 2


def test_a_shutdown_from_a_handler_does_not_wait_while_the_queue_is_locked():
    pending = rg.recv(0, timeout=0.2, async_op=True)
    with mock.patch.object(CallQueue, "_accept", side_effect=lambda *_: rg.shutdown()):
        rg.barrier(async_op=True).wait()
    with pytest.raises(rg.PeerTimeoutError):
        pending.wait()


def test_a_handlers_error_is_not_taken_for_a_thread_that_cannot_start():
    def handler(*_):
        raise RuntimeError("preempted")

    _thread_pool.stop()
    previous, task = signal.signal(signal.SIGUSR2, handler), mock.Mock()
    try:
        with (
            mock.patch.object(threading.Thread, "start", side_effect=lambda: signal.raise_signal(signal.SIGUSR2)),
            pytest.raises(RuntimeError, match="preempted"),
        ):
            _thread_pool.submit(task)
    finally:
        signal.signal(signal.SIGUSR2, previous)
    task.assert_not_called()


def test_a_transfer_that_ends_as_its_peer_leaves_is_not_polled_again():
    rg.barrier()
    answers = iter([False, True])
    with mock.patch.object(watchdog.Diagnosis, "departure", return_value={"kind": "error"}):
        watchdog.Watchdog(communicator_of([0]), mock.Mock(timeout=1)).wait(lambda seconds: next(answers))
    assert list(answers) == []


def test_a_message_to_oneself_has_the_same_number_at_both_ends(tmp_path):
    for _ in range(2):
        rg.send(1, 0)
        rg.recv(0)
    assert [call["number"] for call in json.loads(rg.dump_trace(tmp_path).read_text())["calls"]] == [1, 1, 2, 2]


def test_a_doorbell_times_out_however_short_the_wait():
    doorbell = Doorbell()
    for step in range(2000):
        doorbell.ring()
        doorbell.ring()
        assert (doorbell.wait(0), doorbell.wait(1e-7 * (step % 20))) == (True, False)
