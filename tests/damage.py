"""Damage a stored file, as a failing disk or a broken copy does."""

from contextlib import contextmanager


def cut(file, share=0.5):
    """Keep only this share of the file's bytes, and lose at least one."""
    data = file.read_bytes()
    file.write_bytes(data[: _position(data, share)])


def flip(file, share=0.5, bits=0x01):
    """Change the byte that lies this share of the way in. One low bit keeps most text valid, which is the hard case."""
    data = bytearray(file.read_bytes())
    data[_position(data, share)] ^= bits
    file.write_bytes(data)


@contextmanager
def restored(file):
    """Put the file's bytes back when the block ends."""
    data = file.read_bytes()
    try:
        yield
    finally:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)


def _position(data, share):
    return min(int(len(data) * share), len(data) - 1)
