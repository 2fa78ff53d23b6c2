import io
import os
import pickle
import subprocess
import sys
import time
from types import SimpleNamespace

import layouts
import pytest
from hypothesis import given
from hypothesis import strategies as st

from infra import console, phase
from infra.storage import Location
from trainer.launch import relay

ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


@pytest.fixture
def clock(monkeypatch):
    now = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(phase, "time", SimpleNamespace(monotonic=lambda: now.seconds))
    return now


@pytest.fixture
def hurried(monkeypatch):
    for name in ("SECONDS_BETWEEN_LINES", "SECONDS_OF_SILENCE", "TICK_SECONDS"):
        monkeypatch.setattr(console, name, 0.01)
    monkeypatch.setattr(console, "SECONDS_BEFORE_A_BAR", 0)


def wait_for(text, read):
    seen, deadline = "", time.monotonic() + 20
    while text not in seen:
        assert time.monotonic() < deadline, seen[-500:]
        time.sleep(0.01)
        seen += read()


def test_a_slow_first_step_is_no_part_of_the_estimate(clock):
    training = phase.Phase("Training", 1000, 0)
    clock.seconds = 25
    training.report(1, "loss 3")
    assert str(training) == "Training 1/1,000, 0:00:25 so far  loss 3"
    for step in range(2, 201):
        clock.seconds += 0.1
        training.report(step)
    assert str(training) == "Training 200/1,000, 0:01:20 left"


def test_a_first_burst_of_parallel_results_is_no_part_of_it_either(clock):
    sharding = phase.Phase("Sharding", 80, 0)
    for done in range(1, 41):  # eight workers, each of which takes 20 s for a shard
        clock.seconds = 20 * -(-done // 8) + done % 8 / 100
        sharding.report(done)
    assert sharding.seconds_left() == pytest.approx(100, rel=0.01)


def test_the_estimate_follows_a_change_of_pace(clock):
    work = phase.Phase("Work", 2000, 0)
    for done in range(1, 1001):
        clock.seconds += 1 if done < 500 else 4
        work.report(done)
    assert work.seconds_left() == pytest.approx(4000)


def test_a_log_shows_work_that_reports_nothing_and_work_inside_other_work(hurried, capsys):
    with console.progress("Training", 10):
        wait_for("Training 0/10, 0:00:0", lambda: capsys.readouterr().out)
        with console.progress("Encoding images", 500) as report:
            report(7)
            wait_for(" so far | Encoding images 7/500", lambda: capsys.readouterr().out)


def test_a_terminal_shows_a_bar_for_each_and_reads_no_markup(hurried, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stdout", terminal)
    monkeypatch.setenv("TERM", "xterm")
    with console.progress("Starting [red]Ray"), console.progress("Encoding", 500) as report:
        report(7)
        wait_for("7/500", terminal.getvalue)
    assert "Starting [red]Ray" in terminal.getvalue()


def test_a_worker_s_progress_reaches_the_driver_s_log(hurried, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(relay, "SECONDS_BETWEEN_UPDATES", 0)
    driver = relay.ProgressRelay(Location(tmp_path / "progress"))
    worker = pickle.loads(pickle.dumps(driver))
    with console.progress("Encoding images", 500, start=7):
        worker.send()
    with console.progress("Training", 10):
        driver.show()
        wait_for(" so far | Encoding images 7/500", lambda: capsys.readouterr().out)
        monkeypatch.setattr(console, "inner_progress", lambda: "")
        worker.send(), driver.show()
        wait_for(" so far\n", lambda: capsys.readouterr().out)


def test_a_silent_command_says_that_it_is_working(hurried, capsys):
    with console.command_output():
        wait_for("Still working, 0:00:0", lambda: capsys.readouterr().err)


@given(
    st.text(st.characters(exclude_categories=())),
    st.sampled_from(["ascii", "utf-8", "cp1252"]),
    st.sampled_from(["strict", "surrogateescape", console.ESCAPE]),
)
def test_printing_never_raises_and_keeps_what_it_can(text, encoding, errors):
    stream = io.TextIOWrapper(io.BytesIO(), encoding, errors, newline="")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stdout", stream)
        console.say(text)
    if not any("\ud800" <= character <= "\udfff" for character in text):
        assert stream.buffer.getvalue() == f"{text}\n".encode(encoding, "backslashreplace")


@pytest.mark.slow
def test_a_command_works_in_an_ascii_locale(tmp_path):
    table = "image,label\n0.jpg,épanchement\n1.jpg,normal\n".encode()
    layouts.write(tmp_path, layouts.pictures("0.jpg", "1.jpg") | {"t.csv": table})

    def shard(out):
        words = [sys.executable, "-m", "pipeline.shard", "table", tmp_path / "t.csv", tmp_path / out, "--local"]
        return subprocess.run(words, env=os.environ | ASCII_LOCALE, cwd=layouts.REPOSITORY, capture_output=True)

    done, refused = shard("out"), shard("é")
    assert done.returncode == 0 and b"\\xe9panchement" in done.stdout
    assert refused.returncode == 2 and f"{tmp_path}/é is not text in this locale".encode() in refused.stderr


def test_a_closed_pipe_ends_a_command_without_a_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    words = [sys.executable, "-c", "from infra import cli, console; cli.run(lambda argv: console.say('hit'))"]
    ended = subprocess.run(words, stdout=writer, stderr=subprocess.PIPE, cwd=layouts.REPOSITORY)
    os.close(writer)
    assert (ended.returncode, ended.stderr) == (141, b"")
