"""The README.md of a model folder."""

from trainer.config import Config
from trainer.model.dual_encoder import DualEncoder


def model_card(model: DualEncoder, config: Config, samples: dict[str, int], step: int) -> str:
    """The card of the model at `step`, given each data set's size. It travels, so it names no path and no sample."""
    architecture = model.architecture
    loss = ", ".join(f"{key} {value}" for key, value in config.loss.resolved().items() if key != "options")
    data = ", ".join(f"{name} ({count:,} samples)" for name, count in samples.items())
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
| Training | {step:,} of {config.steps:,} steps of {config.batch_size} |
| Data | {data} |

```python
from trainer import load_model

model = load_model("this-folder")
cosines = model.embed_texts(["a dog on a beach"]) @ model.embed_images(["photo.jpg"]).T
```

The terms of the data and of the pretrained encoders apply to these weights. A model can reveal things about its
training data, and this one is not a medical device.
"""
