"""What a finished run says about itself: its results and its model card."""

import platform
from contextlib import suppress
from importlib import metadata
from typing import Any

from trainer.launch.job import Job
from trainer.model.dual_encoder import DualEncoder
from trainer.runs.folder import FORMAT

PACKAGES = ("unireco", "torch", "timm", "transformers", "ray")


def results(steps: int, scores: dict[str, float], best: dict[str, Any] | None) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {"format": FORMAT, "steps": steps, "metrics": scores, "best": best, "versions": versions}


def card(job: Job, model: DualEncoder, step: int) -> str:
    """It travels with the model, so it names no path and no sample."""
    architecture, config = model.architecture, job.config
    loss = ", ".join(f"{key} {value}" for key, value in config.loss.resolved().items() if key != "options")
    data = ", ".join(f"{member.name} ({len(member.rows):,} samples)" for member in job.mix.members)
    return f"""\
---
library_name: unireco
pipeline_tag: zero-shot-image-classification
---
# An image-text model trained with unireco

| | |
|---|---|
| Image tower | {architecture.image.name}, at {architecture.preprocess.size} px |
| Text tower | {architecture.text.name}, up to {architecture.max_tokens} tokens, {architecture.text_pooling} pooling |
| Embeddings | {architecture.dim} dimensions, from {architecture.head} heads |
| Loss | {loss.removeprefix("name ")} |
| Training | {step:,} of {job.steps:,} steps of {config.batch_size} |
| Data | {data} |

```python
from trainer import load_model

model = load_model("this-folder")
cosines = model.embed_texts(["a dog on a beach"]) @ model.embed_images(["photo.jpg"]).T
```

The terms of the data and of the pretrained encoders apply to these weights. A model can reveal things about its
training data, and this one is not a medical device.
"""
