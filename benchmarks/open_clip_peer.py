"""open_clip's own training program, with the encoders, frozen layers, shards, batch and precision of a Config."""

import io
import json
import logging
import os
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import torch

from benchmarks.turns import Timings
from trainer import Config
from trainer.model.devices import choose_dtype
from trainer.model.towers import TimmTower

PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "amp_bf16", torch.float16: "amp"}
COMPILED = ["--torchcompile", "--torchcompile-mode=reduce-overhead", "--text-pad-multiple=8"]


def fastest_flags(config: Config, loaders: int) -> list[str]:
    """To go with `variable_text`. Unlike ours, its bucketing changes which samples meet."""
    bucketing = ["--length-bucketing", f"--bucket-chunk={config.batch_size}"]
    return [*bucketing, f"--workers={loaders}", "--opt-kwargs", "fused=True"]


def train(config: Config, device: torch.device, variable_text: bool, flags: list[str], _: Timings) -> None:
    import open_clip
    from open_clip_train import data
    from open_clip_train.main import main
    from transformers.utils.logging import disable_progress_bar

    # A shuffle buffer that is still filling reads two samples for each that it gives, which a long run does not.
    os.environ["OPENCLIP_WDS_SAMPLE_SHUFFLE_SIZE"] = os.environ["OPENCLIP_WDS_SAMPLE_SHUFFLE_INITIAL"] = "1000"
    # webdataset 1 ends each tar with an empty record, which open_clip, written for 0.2, does not expect.
    expand = data.tar_file_expander
    data.tar_file_expander = lambda *given, **named: filter(None, expand(*given, **named))
    logging.disable(logging.WARNING)
    disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(io.StringIO()):
        architecture = Path(scratch) / "peer.json"
        architecture.write_text(json.dumps(_architecture(config, variable_text)))
        open_clip.add_model_config(architecture)
        main(["--model=peer", f"--logs={scratch}", *_same_run(config, device), *_same_frozen_layers(config), *flags])


def _architecture(config: Config, variable_text: bool) -> dict:
    model = config.model
    return {
        "embed_dim": model.dim,
        "custom_text": True,
        "vision_cfg": {"timm_model_name": model.image, "timm_proj": model.head, "image_size": config.inputs.image_size},
        "text_cfg": {
            "hf_model_name": model.text,
            "hf_tokenizer_name": model.text,
            "hf_proj_type": model.head,
            "hf_pooler_type": f"{model.text_pooling}_pooler",
            "variable_text": variable_text,
        },
    }


def _same_run(config: Config, device: torch.device) -> list[str]:
    shards = sorted(Path(config.data[0].path).glob("shards/train-*.tar"))
    return [
        f"--train-data={'::'.join(map(str, shards))}",
        "--dataset-type=webdataset",
        "--dataset-resampled",
        f"--train-num-samples={10**8}",
        f"--batch-size={config.batch_size}",
        f"--device={device}",
        f"--precision={PRECISIONS[choose_dtype(config.precision, device)]}",
    ]


def _same_frozen_layers(config: Config) -> list[str]:
    """open_clip counts the blocks that stay unlocked, and the head as one more."""
    from timm.models import group_parameters
    from transformers import AutoConfig

    model, flags = config.model, []
    if model.frozen_image_layers:
        with torch.device("meta"):
            tower = TimmTower(model.image, {})
        frozen = set(tower.lower_layers(model.frozen_image_layers))
        blocks = group_parameters(tower.encoder, tower.encoder.group_matcher()).values()
        unlocked = sum(tower.encoder.get_parameter(names[0]) not in frozen for names in blocks)
        flags += ["--lock-image", f"--lock-image-unlocked-groups={unlocked + 1}", "--lock-image-freeze-bn-stats"]
    if model.frozen_text_layers:
        unlocked = AutoConfig.from_pretrained(model.text).num_hidden_layers - model.frozen_text_layers
        flags += ["--lock-text", f"--lock-text-unlocked-layers={unlocked + 1}"]
    return flags
