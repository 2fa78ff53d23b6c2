import base64
import filecmp
import json
import os
import resource
import runpy
import signal
import socket
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import layouts
import numpy as np
import pages
import pandas as pd
import pytest
import runs
import timm
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from infra.errors import StorageError, UserError
from infra.storage import Location, temporary_name
from infra.tracking.store import Store
from pipeline.formats.images import load_image
from trainer import load_model, predict
from trainer.config import InputsConfig, ModelConfig
from trainer.export import main
from trainer.exports import onnx_embed, to_onnx
from trainer.model.build import build_model
from trainer.model.classifier import Calibration, Classifier
from trainer.model.folder import save_model
from trainer.model.preprocess import Preprocess

TEXTS = ["a red circle", "", "the bar is green . " * 20, "an unknown word"]
NOT_IN_A_SERVER = ("ray", "webdataset", "braceexpand", "pysbd", "optuna", "open_clip")


def export(model, out, form):
    main([str(model), str(out), "--to", form])
    return out


def noise(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(0, np.iinfo(dtype).max, shape, dtype)


PICTURES = [Image.fromarray(noise(*shape)) for shape in [(40, 57, 3), (33, 32), (64, 48, 4)]]
PICTURES.append(Image.fromarray(noise(40, 40, dtype=np.uint16)))
PIXEL = base64.b64encode(layouts.encode(PICTURES[1], "PNG")).decode()


@pytest.fixture(scope="module")
def model(trained):
    return load_model(trained / "model")


@pytest.fixture(scope="module")
def onnx(trained, tmp_path_factory):
    return export(trained / "model", tmp_path_factory.mktemp("onnx"), "onnx")


@pytest.mark.slow
def test_onnx_runtime_gives_the_model_s_embeddings_for_any_batch_and_length(onnx, model):
    exported = runpy.run_path(str(onnx / "embed.py"))["Model"](onnx)
    for count in (1, 4):
        pictures, texts = PICTURES[:count], TEXTS[:count]
        np.testing.assert_allclose(exported.embed_images(pictures), model.embed_images(pictures), atol=1e-4, rtol=0)
        np.testing.assert_allclose(exported.embed_texts(texts), model.embed_texts(texts), atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def predicted(trained, tmp_path_factory):
    """Some files, and their table from `unireco predict`. One is large and turned, and one is unlike the others."""
    raw = tmp_path_factory.mktemp("pictures")
    for colour in tiny.COLOURS:
        tiny.draw(colour, "bar", 0).save(raw / f"{colour}.png")
    turned = Image.Exif()
    turned[0x0112] = 6
    tiny.draw("red", "circle", 0).resize((600, 520)).save(raw / "large.jpg", exif=turned)
    Image.fromarray(np.tile(np.repeat(np.array([0, 255], np.uint8), 4), (48, 6))).save(raw / "stripes.png")
    predict.main([str(trained / "model"), str(raw), str(raw / "out.csv"), "--precision", "fp32"])
    table = pd.read_csv(raw / "out.csv", keep_default_na=False)
    assert set(table["unlike_training"]) == {True, False}
    return [raw / name for name in table["id"]], table.drop(columns=["id", "error"])


@pytest.mark.slow
def test_the_onnx_export_gives_the_tags_of_predict(onnx, predicted):
    files, table = predicted
    rows = runpy.run_path(str(onnx / "embed.py"))["Model"](onnx).predict(files)
    pd.testing.assert_frame_equal(pd.DataFrame(rows), table, atol=1e-3)


@pytest.mark.parametrize("thresholds", [None, [0.3] * 5])
def test_the_onnx_graph_calibrates_each_attribute_and_the_other_classes(thresholds):
    calibration = Calibration([1.0, 1, 2, 3, 3], [0.0, 0, 1, -1, 0], thresholds, {"size": [0, 1]})
    torch.manual_seed(0)
    classifier, vectors = (
        Classifier(list("abcde"), "embedding", torch.randn(5, 8), torch.randn(5), calibration),
        torch.randn(50, 8),
    )
    probabilities, decided = to_onnx._classify(classifier, vectors)
    expected = calibration.probabilities(classifier.scores(vectors))
    np.testing.assert_allclose(probabilities, expected, atol=1e-5)
    np.testing.assert_array_equal(decided, calibration.decide(expected))


@pytest.mark.slow
def test_the_onnx_script_needs_no_torch_and_none_of_our_code(onnx, model, tmp_path):
    layouts.write(tmp_path, {f"{name}.py": "raise ImportError" for name in ("torch", "transformers", "trainer")})
    PICTURES[0].save(tmp_path / "picture.png")
    command = [sys.executable, onnx / "embed.py", "picture.png", TEXTS[0]]
    printed = subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": "."}, text=True)
    cosine = model.embed_texts(TEXTS[0]) @ model.embed_images(PICTURES[0]).T
    assert float(printed.split()[0]) == pytest.approx(cosine.item(), abs=1e-3)
    assert not [file.name for file in onnx.iterdir() if b"site-packages" in file.read_bytes()]


@given(
    shape=st.tuples(st.integers(1, 90), st.integers(1, 90)),
    resize=st.sampled_from(["crop", "pad", "squash"]),
    rounding=st.sampled_from(["even", "down"]),
    orientation=st.integers(1, 8),
)
def test_the_onnx_script_makes_the_model_s_pixels(shape, resize, rounding, orientation):
    picture, preprocess = (
        Image.fromarray(noise(*shape, 3)),
        Preprocess(32, resize, [], [], crop_rounding=rounding, crop_pct=0.9),
    )
    picture.getexif()[0x0112] = orientation
    picture.info["exif"] = picture.getexif().tobytes()
    theirs = onnx_embed.square(onnx_embed.read(picture), asdict(preprocess))
    np.testing.assert_array_equal(theirs, preprocess.square(load_image(picture)))


@pytest.mark.parametrize(("image", "options"), [("test_resnet", {"act_layer": "silu"}), ("test_vit", {})])
@torch.no_grad()
def test_timm_alone_gives_the_backbone_s_features(text_encoder, tmp_path, image, options):
    config = ModelConfig(image=image, text=str(text_encoder), pretrained=False, image_options=options)
    model = build_model(config, InputsConfig(image_size=48))
    save_model(model, Location(tmp_path / "model"))
    backbone = timm.create_model(f"local-dir:{export(tmp_path / 'model', tmp_path / 'out', 'timm')}", pretrained=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(backbone))
    features = backbone.eval()(transform(PICTURES[0])[None])
    torch.testing.assert_close(features, model.features_of_images(PICTURES[:1]), atol=1e-4, rtol=0)


def test_the_backbone_takes_a_training_step_in_the_manual_s_detector(trained, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export(trained / "model", "exports/timm", "timm")
    names = {}
    exec(next(block for block in pages.blocks("using.md", "python") if "FasterRCNN" in block), names)
    detector, stem = names["detector"], next(names["body"].parameters())
    assert torch.equal(stem, next(model.image.parameters()))

    detector.transform.min_size = (64,)
    target = {"boxes": torch.tensor([[8.0, 8, 40, 40]]), "labels": torch.tensor([1])}
    sum(detector.train()([torch.rand(3, 64, 64)] * 2, [target] * 2).values()).backward()
    torch.optim.SGD(detector.parameters(), lr=0.01).step()
    assert stem.isfinite().all()
    assert not torch.equal(stem, next(model.image.parameters()))


@pytest.fixture(scope="module")
def ask(trained, tmp_path_factory):
    """Post rows to `mlflow models serve` of the run's logged model, without unireco and its training libraries."""
    folder, address = tmp_path_factory.mktemp("served"), f"runs:/{runs.in_mlflow(trained)[1][0].info.run_id}/model"
    layouts.write(folder, {"sitecustomize.py": f"import sys; sys.modules.update(dict.fromkeys({NOT_IN_A_SERVER}))"})
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = f"mlflow models serve -m {address} --env-manager local --host 127.0.0.1 --port {port}".split()
    variables = os.environ | {"PATH": path, "PYTHONPATH": str(folder), "TMPDIR": str(folder)}
    variables["MLFLOW_TRACKING_URI"] = Store.from_environment().uri
    server = subprocess.Popen(command, cwd=folder, env=variables, start_new_session=True)

    def ask(*rows, **params):
        body = json.dumps({"dataframe_records": rows} | ({"params": params} if params else {})).encode()
        request = Request(f"http://127.0.0.1:{port}/invocations", body, {"Content-Type": "application/json"})
        with build_opener(ProxyHandler({})).open(request, timeout=120) as answer:
            return json.load(answer)["predictions"]

    try:
        while not listens(port):
            assert server.poll() is None, "the server ended"
            time.sleep(0.2)
        yield ask
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_the_mlflow_export_is_the_logged_model_that_the_next_tests_serve(trained, tmp_path):
    export(trained / "model", tmp_path / "export", "mlflow")
    client, [run] = runs.in_mlflow(trained)
    [output] = client.get_run(run.info.run_id).outputs.model_outputs
    logged = Path(client.get_logged_model(output.model_id).artifact_location.removeprefix("file://"))
    exported = Location(tmp_path / "export").files().keys() - {"export.json", "MLmodel"}
    assert "data/model/predictor.safetensors" in exported
    assert filecmp.cmpfiles(tmp_path / "export", logged, exported, shallow=False)[1:] == ([], [])


@pytest.mark.slow
def test_a_served_model_embeds_texts_pictures_and_dicom(ask, model):
    files = [layouts.encode(PICTURES[0], "PNG"), layouts.dicom(noise(40, 40, dtype=np.uint16))]
    images = [{"image": base64.b64encode(file).decode()} for file in files]
    expected = torch.cat([model.embed_images(files), model.embed_texts([TEXTS[0], "007"])])
    np.testing.assert_allclose(ask(*images, {"text": TEXTS[0]}, {"text": "007"}), expected, atol=1e-5, rtol=0)
    np.testing.assert_allclose(ask({"text": "007"}), expected[3:], atol=1e-5, rtol=0)


@pytest.mark.slow
def test_a_served_model_gives_the_tags_of_predict(ask, predicted):
    files, table = predicted
    images = [{"image": base64.b64encode(file.read_bytes()).decode()} for file in files]
    pd.testing.assert_frame_equal(pd.DataFrame(ask(*images, predict=True)), table, atol=1e-4)
    with pytest.raises(HTTPError, match="400"):
        ask({"text": "red"}, predict=True)


@pytest.mark.slow
def test_a_served_model_scores_each_row_s_classes(ask, model):
    image = {"image": base64.b64encode(layouts.encode(PICTURES[0], "PNG")).decode()}
    classes, templates = ["red", "green", "blue"], ["a {} circle", "the bar is {}"]
    default, named, own, plain = ask(
        image | {"classes": classes},
        image | {"classes": classes[:1], "prompts": "chest-pairs"},
        image | {"classes": classes[1:], "prompts": "\n".join(templates)},
        {"text": "red", "classes": None},
    )
    for found, names, prompts in (
        (default, classes, "photo"),
        (named, ["red"], "chest-pairs"),
        (own, classes[1:], templates),
    ):
        expected = dict(zip(names, model.classify(PICTURES[:1], names, prompts)[0].tolist(), strict=True))
        assert found == pytest.approx(expected, abs=1e-5)
    np.testing.assert_allclose(plain, model.embed_texts("red")[0], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a", "image": "YQ=="}, "either"),
        ({"image": "YQ=="}, "no known image"),
        ({"image": "a.jpg"}, "base64"),
        ({"text": "a", "classes": ["a"]}, "goes with"),
        ({"image": PIXEL, "classes": ["a", " "]}, "a name for each"),
        ({"image": PIXEL, "classes": ["a"], "prompts": "model/MLmodel"}, "one a line"),  # a file that the server has
        ({"image": PIXEL, "classes": ["a"] * 2000}, "at most"),
    ],
)
@pytest.mark.slow
def test_a_served_model_refuses_a_bad_row(ask, row, message):
    with pytest.raises(HTTPError) as refusal:
        ask(row)
    assert refusal.value.code == 400
    assert message in refusal.value.read().decode()


def test_a_damaged_export_is_not_called_complete(trained, tmp_path):
    out = export(trained / "model", tmp_path / "out", "timm")
    whole = layouts.contents(out)
    (out / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(UserError, match=r"model.safetensors .* delete .*config.json"):
        export(trained / "model", out, "timm")
    (out / "config.json").unlink()
    assert layouts.contents(export(trained / "model", out, "timm")) == whole


@pytest.mark.parametrize("form", ["transformers", "timm", "model"])
def test_a_full_disk_is_one_line_and_leaves_nothing(trained, tmp_path, form):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(StorageError, match="File too large") as failure:
            export(trained / "model", tmp_path / "out", form)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "\n" not in str(failure.value) and not (tmp_path / "out").exists()


def test_an_export_carries_on_in_its_own_folder_and_in_no_other(trained, tmp_path, capsys):
    out = export(trained / "model", tmp_path / "out", "timm")
    whole = layouts.contents(out)
    export(trained / "model", out, "timm")
    assert "is complete" in capsys.readouterr().out
    (out / "config.json").rename(out / temporary_name())
    export(trained / "model", out, "timm")

    with pytest.raises(UserError, match="form was 'timm' and is now 'onnx'"):
        export(trained / "model", out, "onnx")
    with pytest.raises(UserError, match="holds something else"):
        export(trained / "model", tmp_path, "timm")
    with pytest.raises(UserError, match="Did you mean"):
        export(trained, tmp_path / "new", "timm")
    assert layouts.contents(out) == whole
    assert not (tmp_path / "new").exists()
