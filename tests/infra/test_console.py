import io
import logging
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

from infra import console, streams
from infra.cluster import relay
from infra.storage import Location

ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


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


def test_a_notebook_gets_one_live_line_that_messages_erase(hurried, monkeypatch):
    monkeypatch.setattr(sys, "stdout", cell := io.StringIO(newline=""))
    cell.parent_header = {}
    with console.progress("Encoding", 10) as report:
        report(3)
        wait_for("Encoding 3/10", cell.getvalue)
        console.say("A message.")
    assert [line.rpartition("\r")[2] for line in cell.getvalue().split("\n")] == ["A message.", ""]


def test_a_slow_first_step_is_no_part_of_the_time_left(monkeypatch):
    now = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(console._tracker(), "get_time", lambda: now.seconds)
    with console.progress("Training", 1000) as report:
        now.seconds = 25
        report(1, "loss 3")
        assert console.inner_progress() == "Training 1/1,000, 0:00:25 so far  loss 3"
        for step in range(2, 201):
            now.seconds += 0.125
            report(step)
        assert console.inner_progress() == "Training 200/1,000, 0:01:40 left"


def test_a_host_program_can_silence_it(hurried, monkeypatch, capsys):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    logger = logging.getLogger("unireco")
    logger.setLevel(logging.ERROR)
    try:
        with console.progress("Training", 10):
            console.say("A line."), console.warn("A warning."), console.table(["a"], [[1]])
            time.sleep(0.05)
    finally:
        logger.setLevel(logging.INFO)
    assert capsys.readouterr() == ("", "")


def test_a_host_program_can_take_the_records(monkeypatch, caplog, capsys):
    monkeypatch.setattr(logging.getLogger("unireco"), "handlers", [caplog.handler])
    console.say("100% of %s"), console.warn("A warning.")
    assert caplog.record_tuples == [("unireco", logging.INFO, "100% of %s"), ("unireco", logging.WARNING, "A warning.")]
    assert capsys.readouterr() == ("", "")


def test_an_id_cannot_start_a_line_or_an_escape_code(capsys):
    name, shown = "a\n0.99 b\x1b[2J\r\x9b\u202e", r"a\n0.99 b\x1b[2J\r\x9b\u202e"
    console.say(f"\n0.5 {name}"), console.table(["class", "n"], [[name, 1]])
    console.warn(name), console.error(f"No {name}")
    printed, complaints = capsys.readouterr()
    assert printed.splitlines() == ["", f"0.5 {shown}", f"{'class':<{len(shown)}}  n", f"{shown}  1"]
    assert complaints.splitlines() == [f"warning: {shown}", "error: No a", f"  {shown[3:]}"]


def test_a_terminal_gets_a_coloured_label_and_no_markup(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    console.warn("[red]" + "long " * 50)
    assert terminal.getvalue().startswith("\x1b[33mwarning: \x1b[0m[red]" + "long " * 49)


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
    st.sampled_from(["strict", "surrogateescape", streams.ESCAPE]),
)
def test_printing_never_raises_and_keeps_what_it_can(text, encoding, errors):
    stream = io.TextIOWrapper(io.BytesIO(), encoding, errors, newline="")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stdout", stream)
        console.logger.info(text)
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
