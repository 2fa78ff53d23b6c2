import tempfile

from hypothesis import given
from hypothesis import strategies as st

from infra.storage import Location
from trainer.runs.log import LogReader, LogWriter


@given(st.lists(st.sampled_from(["append", "read"]) | st.integers(0, 5), max_size=30))
def test_a_reader_follows_a_log_through_any_resumes(actions):
    with tempfile.TemporaryDirectory() as folder:
        file, expected = Location(folder) / "metrics.jsonl", []
        writer, reader = LogWriter(file, 0), LogReader(file)
        for clock, action in enumerate([*actions, "read"]):
            if action == "append":
                expected.append({"step": len(expected) + 1, "samples_per_second": clock})
                writer.append(expected[-1])
            elif action == "read":
                assert reader.lines() == expected
            else:
                writer, expected = LogWriter(file, action), expected[:action]


def test_a_reader_does_not_go_over_old_lines_again(tmp_path):
    file = Location(tmp_path / "metrics.jsonl")
    writer, reader = LogWriter(file, 0), LogReader(file)
    for step in (1, 2):
        writer.append({"step": step})
    reader.lines()
    file.write_bytes(b"?" + file.read_bytes()[1:])  # reading from the top would stumble over this
    writer.append({"step": 3})
    assert [line["step"] for line in reader.lines()] == [1, 2, 3]
