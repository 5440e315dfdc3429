"""The status of jobs too large or too long to run here, the page, and the command without a job."""

import io
import json
import re
import shutil
import subprocess
import sys
import time
from html.parser import HTMLParser
from unittest import mock

import rankgroup as rg
from rankgroup._call_site import Site
from rankgroup._communicator.call import Call, Leaves, new_signature
from rankgroup._communicator.ranks import resolve
from rankgroup._communicator.snapshot import (
    Answer,
    History,
    Place,
    Sample,
    Snapshot,
    Span,
    Stack,
    Total,
    as_json,
    read_answer,
)
from rankgroup._communicator.statistics import Statistics
from rankgroup._tools import status_view
from rankgroup._tools.cli import main
from rankgroup._tools.status_asking import Answers
from rankgroup._tools.status_verdict import Status

from ..matrix import PYTHON, ROOT

NASTY = "[bold]<script>\x1b[2J\udcff&.py"


def snapshot(rank, size, waits, place, skew=0):
    spans = [Span("world", tick, tick + waits, tick + waits + 1) for tick in range(skew, 1000 + skew, 10)]
    history = History(skew, 1000 + skew, 2, {"world": [*range(size)]}, spans, {}, [Total(0, "all_reduce", place, 100)])
    report = dict(calls=[], observed=[], begun={}, joined=[], deferred=[], line="", has_threads=False)  # noqa: C408
    own = Snapshot(
        rank, f"host{rank // 8}", 1, place.file, False, report, history, place, samples=[Sample(place, place, 9)]
    )
    own.skew, own.stacks = skew, [Stack("MainThread", (("main", place),))]
    return read_answer(as_json(Answer([own]))).snapshots[0]


def text_of(snapshots):
    status, stream = Status(Answers("abc", len(snapshots), dict(enumerate(snapshots)))), io.StringIO()
    status_view.show(status_view.summary(status, stream), stream)
    return stream.getvalue()


def test_512_ranks_fit_on_a_screen_whatever_their_clocks_say():
    usual, slow = Place("/a/train.py", 50, "loss.backward()"), Place("/a/train.py", 48, "next(loader)")
    text = text_of([snapshot(n, 512, *((0, slow) if n == 77 else (6, usual)), skew=n // 8 * 999) for n in range(512)])
    assert text.startswith(
        "Straggler: the others spent 60% of the last 10 s waiting for rank 77, "
        "which spends that time at train.py:48 (next(loader)).\n"
    )
    assert "\n0-76, 78-511 " in text
    assert len(text.splitlines()) <= 24


def test_a_few_ranks_with_less_to_do_blame_nobody():
    assert text_of([snapshot(n, 4, 8 * (n == 0), Place("a.py", 1)) for n in range(4)]).startswith("Healthy")


def test_text_from_the_job_stays_text_in_the_terminal():
    text = text_of([snapshot(n, 2, 8 * n, Place(NASTY, 1 + n, NASTY)) for n in range(2)])
    assert text.count(r"[bold]<script>\x1b[2J\udcff&.py") >= 8
    assert text.replace("\n", "").isprintable()


def test_memory_is_bounded_and_the_totals_are_whole():
    def now():
        return clock[0]

    group, clock = resolve((0, 1), "", 0), [1000.0]
    with mock.patch.object(time, "monotonic", now):
        statistics, sizes = Statistics(), []
        for number in range(1, 120_001):
            began, clock[0] = clock[0], clock[0] + 0.05
            site, leaves = Site("generated", number % 3000), Leaves.of([("cpu", "float32", [2])] * 20)
            call = Call(new_signature("send", group, ()), (), group, site, began, 1.0, leaves, number=number)
            call.sequence, call.generation = f"tag{number}", "stock" if number % 2 else "own"
            call.began, call.awaited, call.met, call.ended = began, began, began + 0.03, began + 0.04
            statistics.uncounted.append(call)
            if number % 500 == 0:
                statistics.count_batch()
            if number in (30_000, 120_000):
                history = statistics.history(is_whole_job=True)
                sizes.append(len(history.spans) + len(history.progress) + len(history.members) + len(history.totals))
        recent = statistics.history(is_whole_job=False)
    assert sizes[1] <= 1.3 * sizes[0] < 5000
    assert len(statistics._recent) <= 12  # seconds
    assert [sum(getattr(each, name) for each in history.totals) for name in ("calls", "nbytes")] == [
        120_000,
        19_200_000,
    ]
    assert 180 <= sum(each.calls for each in recent.totals) <= 200


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_page_of_version_1_traces_has_the_verdict_and_holds_only_text_from_them(tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "stored" / "trace-v1", tmp_path / "traces")
    for path in folder.iterdir():
        trace = json.loads(path.read_text().replace("stuck_job.py", json.dumps(NASTY)[1:-1]))
        path.write_text(json.dumps(trace | {"host": '"><img src=x>', "backend": "<b>"}))
    with mock.patch("sys.stdout", io.StringIO()) as printed:
        assert main(["trace", str(folder), "--html", str(tmp_path / "page.html")]) == 0
    page = Page((tmp_path / "page.html").read_text())
    assert "Deadlock: ranks 1, 2 wait for each other" in page.text
    assert r"[bold]<script>\x1b[2J\udcff&.py:19" in page.text
    assert "\x1b" not in printed.getvalue()
    assert not {"script", "img", "b", "link"} & {tag for tag, _ in page.tags}
    waits = [int(each["width"]) for tag, each in page.tags if tag == "rect" and each["class"] == "w"]
    assert len([width for width in waits if width > 600]) == 3


def status(*arguments):
    return subprocess.run(["rankgroup", "status", *arguments], capture_output=True, text=True, env=PYTHON.environment())


def test_no_job_one_job_and_several(capsys):
    program = "import rankgroup as rg, sys; rg.init(); print(rg._api.current.job().identity, flush=True); input()"
    with mock.patch("rankgroup._tools.status.find_addresses", list):
        assert main(["status"]) == main(["status", "--watch"]) == main(["status", "--json"]) == 0
    assert re.fullmatch(r'(No job of yours .*\n){2}\{"jobs": \[\]\}\n', capsys.readouterr().out)
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **options) as other:
        rg.init()
        try:
            ids = other.stdout.readline().strip(), rg._api.current.job().identity
            listed, one = status().stdout, status(f" {ids[0][:6].upper()} ").stdout
        finally:
            rg.shutdown()
            other.communicate("\n")
    assert "jobs are running" in listed
    assert [f"Job {each}" in text for text in (listed, one) for each in ids] == [True, True, True, False]
    gone = status(ids[0])
    assert (gone.returncode, f"there is no job {ids[0]!r}" in gone.stderr) == (1, True)
