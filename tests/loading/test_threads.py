import threading

from rangetriton.loading import threads


def test_work_runs_in_parallel_and_ahead_of_the_consumer_but_not_far(monkeypatch):
    monkeypatch.setattr(threads, "THREADS", 8)
    started, all_at_once = [], threading.Barrier(8, timeout=30)

    def work(number):
        started.append(number)
        if number < 8 * 3 and number % 3 == 0:
            all_at_once.wait()
        return number

    results = threads.map_ahead(work, range(1000), chunk=3)
    assert next(results) == 0
    assert 8 <= len(started) <= (2 * 8 + 1) * 3
    assert list(results) == list(range(1, 1000))


def test_work_goes_on_for_as_many_items_as_asked():
    reached = threading.Event()
    results = threads.map_ahead(lambda number: number == 500 and reached.set(), range(1000), 4, ahead=500)
    next(results)
    assert reached.wait(30)
