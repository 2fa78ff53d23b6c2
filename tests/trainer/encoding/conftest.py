import pytest

from trainer.model.encoder import Encoder


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("UNIRECO_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def encoded(monkeypatch):
    """`encoded()` gives how many pictures and texts have been encoded since it was last called."""
    counts, pixels, texts = [0, 0], Encoder.pixels, Encoder.texts

    def count(side, method):
        def counting(encoder, items, *others):
            counts[side] += len(items) if hasattr(encoder.model, "image_head") else 0  # not as a model is being built
            return method(encoder, items, *others)

        return counting

    monkeypatch.setattr(Encoder, "pixels", count(0, pixels))
    monkeypatch.setattr(Encoder, "texts", count(1, texts))

    def take():
        taken, counts[:] = tuple(counts), [0, 0]
        return taken

    return take
