import json
import shutil

import damage
import pyarrow.parquet as pq
import pytest
import tiny
import torch

from infra import cluster
from infra.errors import UserError
from infra.storage import Location, temporary_name
from pipeline import DataSet, make_dataset
from trainer import Searcher, load_model
from trainer.embed import main
from trainer.encoding import workers
from trainer.encoding.inputs import ImageBatches
from trainer.inference import embeddings
from trainer.model.encoder import Encoder
from trainer.model.fingerprint import fingerprint
from trainer.model.folder import save_model


def embed(*words):
    main([*map(str, words), *([] if "--precision" in words else ["--precision", "fp32"])])


def stamps(folder):
    return {file.name: file.stat().st_mtime_ns for file in folder.rglob("part-*")}


def assert_holds(folder, model, dataset, split="all"):
    table, model, dataset = pq.read_table(folder), load_model(model), DataSet(dataset)
    samples = [dataset.read(row) for row in dataset.rows(split)]
    assert table.column_names[:5] == ["id", "group", "split", "embedding", "model"]
    assert table["id"].to_pylist() == [sample.id for sample in samples]
    assert table["group"].to_pylist() == [sample.group for sample in samples]
    assert set(table["model"].to_pylist()) == {fingerprint(model)}
    expected = model.embed_images([sample.images[0] for sample in samples])
    torch.testing.assert_close(torch.tensor(table["embedding"].to_pylist()), expected, atol=1e-5, rtol=0)
    assert (folder / "_SUCCESS").exists()


@pytest.mark.parametrize("split", ["all", "val"])
def test_each_sample_gets_the_model_s_embedding(trained, captioned, tmp_path, monkeypatch, split):
    monkeypatch.setattr(embeddings, "MAX_PART_ROWS", 4)  # so that a shard is several parts
    embed(trained / "model", captioned, tmp_path, "--local", "--split", split, "--batch_size", 3)
    assert_holds(tmp_path, trained / "model", captioned, split)


@pytest.fixture(scope="module")
def one_ray():
    with cluster.connect():
        yield


def stored_vectors(store, count=72):
    """The bytes of each vector by its key. Their order and segments depend on when each worker ends."""
    segments, vectors = [file.read_bytes() for file in store.glob("*.vectors")], {}
    width = sum(map(len, segments)) // count - 20  # a key has 16 bytes, and a checksum 4
    for segment in segments:
        rows = len(segment) // (20 + width)
        vectors |= {segment[16 * row :][:16]: segment[20 * rows + width * row :][:width] for row in range(rows)}
    assert len(vectors) == count
    return vectors


@pytest.mark.ray
def test_evaluate_on_ray_data_writes_what_one_process_does(one_ray, evaluate, model, captioned, tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "MAX_PART_BATCHES", 1)  # 72 samples are then three parts
    results = []
    for flags in ([], ["--workers", 2, "--cpus_per_worker", 1, "--gpus_per_worker", 0]):
        monkeypatch.setenv("UNIRECO_CACHE", str(cache := tmp_path / str(len(flags))))
        scores = evaluate("retrieval", model, captioned, "--split", "all", *flags)
        results.append((scores, {store.name: stored_vectors(store) for store in cache.glob("features/*-*")}))
        monkeypatch.setattr(ImageBatches, "__getitem__", None)  # from now on, this process can encode no picture
    assert results[0] == results[1]
    assert len(results[0][1]) == 2


@pytest.mark.ray
def test_ray_data_finishes_what_was_stopped(one_ray, trained, captioned, tmp_path, monkeypatch, capsys):
    real, out = embeddings._Embedder.__call__, tmp_path / "out"

    def stop_at_the_third(self, part):
        if len(stamps(out)) == 2:
            (out / temporary_name()).write_text("half a part")
            raise KeyboardInterrupt
        return real(self, part)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(embeddings._Embedder, "__call__", stop_at_the_third)
        embed(trained / "model", captioned, out, "--local")
    before = stamps(out)
    assert not (out / "_SUCCESS").exists() and pq.read_table(out).num_rows == 0

    embed(trained / "model", captioned, out, "--gpus_per_worker", 0)
    assert "Ray worker" in capsys.readouterr().out
    assert_holds(out, trained / "model", captioned)
    assert before.items() < stamps(out).items()
    assert not list(out.glob(".*"))


def test_a_second_call_makes_only_what_is_missing(trained, captioned, tmp_path, capsys):
    out = tmp_path / "out"
    embed(trained / "model", captioned, out, "--local")
    before = stamps(out)
    embed(shutil.copytree(trained / "model", tmp_path / "moved"), captioned, out, "--local")
    assert "is complete" in capsys.readouterr().out

    (out / "part-000001.parquet").unlink()
    embed(trained / "model", captioned, out, "--local")
    assert [name for name, stamp in stamps(out).items() if stamp != before[name]] == ["part-000001.parquet"]
    assert_holds(out, trained / "model", captioned)


def test_after_an_update_only_new_pictures_are_encoded(trained, tmp_path, monkeypatch):
    import pandas as pd  # which the bare GPU box lacks, and it collects this file

    model, out, encoded, real = trained / "model", tmp_path / "out", [], Encoder.pixels

    def products(numbers):
        rows = [(f"P{number}", tiny.draw("red", "bar", number), "red", "new") for number in numbers]
        return pd.DataFrame(rows, columns=["id", "image", "label", "state"])

    def shard(frame, **options):
        return make_dataset("table", frame, tmp_path / "set", local=True, quiet=True, **options)

    monkeypatch.setenv("UNIRECO_CACHE", str(tmp_path / "cache"))
    dataset = shard(products(range(60)), id_column="id", keep_columns=["state"], shard_size=4)
    embed(model, dataset.location, out, "--local")
    now = products(range(5, 110))
    now.loc[:4, "label"], now.loc[7, "state"] = "blue", "used"
    dataset = shard(now, update=True)
    with pytest.raises(UserError, match="has changed since"):
        Searcher(model, dataset, embeddings=out)

    loaded = load_model(model)
    monkeypatch.setattr(
        Encoder, "pixels", lambda self, some, *rest: encoded.append(len(some)) or real(self, some, *rest)
    )
    hits = Searcher(loaded, dataset, precision="fp32").search("red", top=999)
    assert sum(encoded) == 50
    expected = now.set_index("id")[["label", "state"]].sort_index().to_numpy().tolist()
    assert hits.set_index("id")[["class", "state"]].sort_index().to_numpy().tolist() == expected

    shutil.rmtree(tmp_path / "cache")  # the folder's own embeddings serve, but for the six corrected samples
    encoded.clear()
    embed(model, dataset.location, out, "--local")
    assert sum(encoded) <= 56 + 1  # loading a model encodes one picture
    assert_holds(out, model, dataset)
    stored = pq.read_table(out).to_pandas().set_index("id")
    assert stored[["class", "state"]].sort_index().to_numpy().tolist() == expected
    assert Searcher(loaded, dataset, embeddings=out).search("red")["id"].tolist() == hits["id"][:10].tolist()


def test_a_part_that_was_cut_short_is_made_again(trained, captioned, tmp_path, capsys):
    embed(trained / "model", captioned, tmp_path, "--local")
    damage.cut(tmp_path / "part-000001.parquet")
    embed(trained / "model", captioned, tmp_path, "--local")
    assert "part-000001.parquet is damaged" in capsys.readouterr().err
    assert_holds(tmp_path, trained / "model", captioned)
    assert not (tmp_path / "_unfinished").exists()


def test_a_folder_of_other_work_is_never_written_to(trained, captioned, labelled, tmp_path):
    model, out = load_model(trained / "model"), tmp_path / "out"
    model.tokenize.tokenizer.add_tokens(["mauve"])
    save_model(model, Location(tmp_path / "other"))
    embed(trained / "model", captioned, out, "--local")
    before = stamps(out)
    for words, message in [
        ((tmp_path / "other", captioned, out), "model was"),
        ((trained / "model", labelled, out), "dataset was"),
        ((trained / "model", captioned, out, "--split", "val"), "split was 'all' and is now 'val'"),
        ((trained / "model", captioned, tmp_path / "other"), "holds something else"),
        ((trained / "model", captioned, out / "_SUCCESS"), "is a file"),
    ]:
        with pytest.raises(UserError, match=message):
            embed(*words, "--local")
    (out / "_settings.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(UserError, match="format version 99"):
        embed(trained / "model", captioned, out, "--local")
    assert stamps(out) == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--split tset", "Did you mean test"),
        ("--batch_size 0", "at least 1"),
        ("--workers 0", "workers must be at least 1"),
        ("--local --workers 2", "--local runs in one process"),
        ("--workers 9999", "9999 worker"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(trained, captioned, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        embed(trained / "model", captioned, tmp_path / "out", *flags.split())
    assert not (tmp_path / "out").exists()


def test_embeddings_that_are_not_numbers_are_not_stored(trained, captioned, tmp_path):
    model = load_model(trained / "model")
    model.image_head.bias.data.fill_(torch.nan)
    save_model(model, Location(tmp_path / "model"))
    with pytest.raises(UserError, match="NaN"):
        embed(tmp_path / "model", captioned, tmp_path / "out", "--local")
    assert not stamps(tmp_path / "out")


@pytest.mark.usefixtures("cuda")
def test_a_gpu_gives_the_cpu_s_embeddings(trained, captioned, tmp_path):
    for gpus in (0, 1):
        embed(
            trained / "model",
            captioned,
            tmp_path / str(gpus),
            "--local",
            "--gpus_per_worker",
            gpus,
            "--precision",
            "auto",
        )
    cpu, gpu = (torch.tensor(pq.read_table(tmp_path / name)["embedding"].to_pylist()) for name in "01")
    torch.testing.assert_close(gpu, cpu, atol=2e-2, rtol=0)
