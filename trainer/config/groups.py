"""The keys under data, model, inputs, loss, optim and val. Their docstrings are the commands' help."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, Self

from infra import plugins
from infra.errors import UserError
from infra.home import home
from infra.storage import Location
from trainer.config.checks import ConfigGroup

MAX_GRID, MAX_LANDMARKS = 8, 8192

Default = Literal["default"]  # "the loss's own", apart from None, which means something to reference_batch


@dataclass(frozen=True)
class DataConfig(ConfigGroup):
    """One data set of a run.

    Args:
        path: The folder that `unireco shard` wrote.
        name: Its name in the scores. Default: the folder's.
        share: Its share of each batch.
        prompts: Templates for its class names: photo, chest, chest-pairs, chest-reports, or a file. Default: those of
            model.init, or by what it holds.
        queries: A table of queries, with which validation also scores its precision.
        prompt_share: How often a sample with both texts and classes gets a prompt. Default: inputs.prompt_share.
    """

    prefix = "data."

    path: str
    name: str | None = None
    share: float | None = None
    prompts: str | list[str] | None = None
    queries: str | None = None
    prompt_share: float | None = None

    def __post_init__(self) -> None:
        place = Location(self.path)
        self._set(path=str(place), name=self.name or place.name, queries=self.queries and str(Location(self.queries)))
        self._check_range(0, 1, "share", above=True)
        self._check_range(0, 1, "prompt_share")

    @classmethod
    def list_of(cls, given: Any) -> list[Self]:
        """Entries from one or several paths, mappings or DataConfigs. Raises UserError if two share a name."""
        if not isinstance(given, list | tuple):
            given = [] if given is None or (isinstance(given, str | Mapping) and not given) else [given]
        entries = []
        for entry in given:
            if isinstance(entry, Mapping) and "path" not in entry:
                raise UserError(f"The data entry {dict(entry)} needs a path.")
            entries.append(cls.of(entry) if isinstance(entry, cls | Mapping) else cls(entry))
        names = [entry.name for entry in entries]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise UserError(f"Two data sets are named {twice!r}. Name one: '{{path: FOLDER, name: other}}'.")
        return entries


@dataclass(frozen=True)
class ModelConfig(ConfigGroup):
    """The dual encoder.

    Args:
        image: A timm name, a transformers vision model by name or folder, or module:Class.
        text: A transformers name or folder, or module:Class.
        pretrained: Start from the encoders' published weights.
        as_published: Run each encoder as its makers do: with its own interpolation and crop margin, and with the
            prompt, pooling and Dense layers of a sentence-transformers model.
        init: A model folder, CLIP or SigLIP to start from. It decides the encoders, heads and tokenizer.
        head: What projects each encoder's output into the shared space.
        lora: A rank above 0 freezes the encoders, and trains LoRA adapters in the layers that would have trained.
        head_init: How the heads start. cca solves linear ones in closed form, from the train split's features.
            Default: cca between two frozen encoders, and otherwise random.
        cca_image_ridge: What CCA adds to the image features' covariance, in units of its mean eigenvalue.
        cca_text_ridge: The same for the text features.
        cca_gap: Above 0, CCA sets images and texts this far apart, so that cosines keep each embedding's length.
        cca_landmarks: Above 0, CCA reads a text by its likeness to this many typical texts, and not linearly. That
            tells a finding from its negation.
        probe: Before the first step, correct the image head by logistic regression on the labels, with this penalty.
        dim: The size of the shared space. Default: 256 between two frozen encoders, and otherwise 512.
        image_grid: Keep where things are: pool a transformers image encoder's patches in this many cells a side.
        grid_margin: The share of the picture, at each edge, that lies outside that grid. The encoder still sees it.
        text_pooling: How a text's tokens become one vector. Default: the encoder's own, or else mean.
        frozen_image_layers: Freeze the image encoder's stem and this many stages or blocks.
        frozen_text_layers: Freeze the text encoder's embeddings and this many layers.
        frozen_batch_norm: Freeze every batch norm, so that the layers that train keep their statistics.
        freeze: Freeze whole encoders. The heads always train. Default: both, but none with model.init, random
            weights, or a key that trains the encoders, such as optim.lr.
        image_options: Arguments for the image encoder, such as drop_path_rate.
        text_options: Changes to the text encoder's configuration, or arguments for its class.
    """

    prefix = "model."

    image: str = "facebook/dinov2-small"
    text: str = "sentence-transformers/all-MiniLM-L6-v2"
    pretrained: bool = True
    init: str | None = None
    head: Literal["mlp", "linear"] = "linear"
    dim: int = 512
    text_pooling: Literal["mean", "max", "cls", "last"] = "mean"
    frozen_image_layers: int = 0
    frozen_text_layers: int = 0
    frozen_batch_norm: bool = False
    freeze: Literal["none", "image", "text", "both"] = "none"
    image_options: dict[str, Any] = field(default_factory=dict)
    text_options: dict[str, Any] = field(default_factory=dict)
    head_init: Literal["random", "cca"] = "random"
    lora: int = 0
    image_grid: int | None = None
    cca_image_ridge: float = 0.3
    cca_text_ridge: float = 0.3
    cca_gap: float = 0.0
    as_published: bool = True
    probe: float | None = None
    cca_landmarks: int = 0
    grid_margin: float = 0.0

    def __post_init__(self) -> None:
        self._check_choices()
        self._check_range(1, math.inf, "dim")
        self._check_range(0, math.inf, "frozen_image_layers", "frozen_text_layers")
        self._check_range(0, 1024, "lora")
        self._check_range(1, MAX_GRID, "image_grid")
        self._check_range(0, 0.25, "grid_margin")
        self._check_range(0, math.inf, "cca_image_ridge", "cca_text_ridge", "probe", above=True)
        self._check_range(0, 100, "cca_gap")
        self._check_range(0, MAX_LANDMARKS, "cca_landmarks")
        if self.cca_gap and self.dim < 3:
            raise UserError("model.cca_gap takes two dimensions of the shared space. Set model.dim to 3 or more.")
        self._set(image=image_encoder_name(self.image), text=absolute_if_there(self.text))
        self._set(init=self.init and absolute_if_there(self.init))

    def landmarks(self) -> int | None:
        """How many a new text head has. Only CCA places them."""
        return self.cca_landmarks if self.cca_landmarks and self.head_init == "cca" else None

    def solves_heads(self) -> bool:
        """Whether the heads are fitted to the training samples before the first step."""
        return self.head_init == "cca" or self.probe is not None


@dataclass(frozen=True)
class InputsConfig(ConfigGroup):
    """How samples become triplets.

    Args:
        image_size: The side of the square that the image encoder sees. Default: the model's own, or else 224; but 154
            for the default encoder when it is frozen.
        resize: How a picture is made square. Default: the model's own, or else crop; but squash for grey pictures,
            such as X-rays, and for the default encoder when it is frozen.
        augment: Random changes to training pictures. Default: none with frozen encoders or adapters on model.init,
            and otherwise crop.
        max_tokens: The most tokens of a text that are read at once. Default: that of model.init, or else 64 to 256, by
            the data.
        prompt_share: How often a sample with both texts and classes gets a prompt.
        positives: Whether a sample's classes are its label only when a prompt was drawn, or always.
        views: Train on all of a sample's images in turn, or only on its first, such as a study's frontal view.
        follow_data: Suit the prompts, resize, max_tokens and the loss to the data, and draw every part of a long text.
            With false, prompts go by the source, long texts are cut, and numbered classes match across data sets.
    """

    prefix = "inputs."

    image_size: int = 224
    resize: Literal["crop", "pad", "squash"] = "crop"
    augment: Literal["none", "crop", "convirt"] = "crop"
    max_tokens: int = 64
    prompt_share: float = 0.25
    positives: Literal["drawn", "classes"] = "drawn"
    views: Literal["all", "first"] = "all"
    follow_data: bool = True

    def __post_init__(self) -> None:
        self._check_choices()
        self._check_range(16, 4096, "image_size")
        self._check_range(3, math.inf, "max_tokens")
        self._check_range(0, 1, "prompt_share")


@dataclass(frozen=True)
class LossConfig(ConfigGroup):
    """The loss. Setting an option that it lacks is an error.

    Args:
        name: A loss, such as infonce, unicl, sigmoid, reco, oc or unireco, or module:Class. Default: unicl for data
            with classes or a model.init that has a temperature, sigmoid between two frozen encoders, or else reco.
        lam: λ of reco, oc and unireco (0.6).
        reference_batch: The batch size that λ is meant for (64); null applies λ as it is at any size.
        tau: τ of infonce and unicl (0.07) and of sigmoid (0.1), or where a learned one starts.
        bias: The bias of sigmoid, or where a learned one starts (-10).
        learn_tau: Learn τ, and sigmoid's bias (true).
        image_weight: The weight of the image-to-text direction (0.5).
        options: The loss's other arguments, and all those of a module:Class.
    """

    prefix = "loss."

    name: str = "reco"
    lam: float | Default = "default"
    reference_batch: int | Default | None = "default"
    tau: float | Default = "default"
    learn_tau: bool | Default = "default"
    image_weight: float | Default = "default"
    options: dict[str, Any] = field(default_factory=dict)
    bias: float | Default = "default"

    def __post_init__(self) -> None:
        from trainer import losses

        if "name" not in self._named:  # an option such as tau asks for a loss that has it
            wanted = set(self.arguments())
            suited = (name for name in (self.name, "unicl", "sigmoid") if wanted <= set(losses.default_options(name)))
            self._set(name=next(suited, self.name))
        if not plugins.is_plugin(self.name) and (misplaced := sorted(self.options.keys() & _LOSS_FIELDS)):
            raise UserError(f"Set {self.name}'s {misplaced[0]} as loss.{misplaced[0]}, and not under loss.options.")
        losses.make_loss(self.name, **self.arguments())

    @classmethod
    def of_stored(cls, stored: Any) -> Self:
        """As `of`, but a module:Class is not imported. Whoever reads a run's settings may not have it, or trust it."""
        if not (isinstance(stored, Mapping) and plugins.is_plugin(str(stored.get("name")))):
            return cls.of(stored)
        if not isinstance(options := stored.get("options", {}), dict):
            raise UserError(f"loss.options must be a mapping, not {options!r}.")
        loss = cls()
        loss._set(name=stored["name"], options=options, _named=("name", "options"))
        return loss

    def arguments(self) -> dict[str, Any]:
        """The options that were set, for `make_loss`."""
        given = {key: value for key, value in asdict(self).items() if value != "default"}
        return {key: value for key, value in given.items() if key not in ("name", "options")} | self.options

    def resolved(self) -> dict[str, Any]:
        """The loss's name, and each of its options with its default filled in."""
        from trainer import losses

        if plugins.is_plugin(self.name):
            return {"name": self.name, "options": self.arguments()}
        values = losses.default_options(self.name) | self.arguments()
        others = {option: values.pop(option) for option in list(values) if option not in _LOSS_FIELDS}
        return {"name": self.name} | values | ({"options": others} if others else {})


_LOSS_FIELDS = {key.name for key in fields(LossConfig)}


def loss_keys(name: str) -> list[str]:
    """The dotted keys of the options of one of our losses. An option that is no field lies under loss.options."""
    from trainer import losses

    return [f"loss.{each}" if each in _LOSS_FIELDS else f"loss.options.{each}" for each in losses.default_options(name)]


@dataclass(frozen=True)
class OptimConfig(ConfigGroup):
    """The optimizer. The learning rate rises linearly, then falls along a cosine.

    Args:
        name: adam adds the weight decay to the gradient; adamw keeps it apart.
        lr: The encoders' learning rate. Default: 0.0001; with model.init 1e-05, or 0.001 for adapters.
        head_lr: That of the heads and τ. Default: lr if that is set, or if all of model.init trains. Otherwise 0.0001
            with model.init, 0.0003 after CCA, and 0.002 for random heads.
        weight_decay: Not applied to norms, biases or τ. Default: 0.01, or 0.1 if all of model.init trains.
        warmup: The share of the steps over which the rate rises. Default: 0.05, or 0.1 with model.init.
        clip: The largest gradient norm; null for no clipping.
    """

    prefix = "optim."

    name: Literal["adamw", "adam", "sgd"] = "adamw"
    lr: float = 1e-4
    head_lr: float | None = None
    weight_decay: float = 0.01
    warmup: float = 0.05
    clip: float | None = 1.0

    def __post_init__(self) -> None:
        self._check_choices()
        self._check_range(0, math.inf, "lr", "head_lr", "weight_decay")
        self._check_range(0, math.inf, "clip", above=True)
        self._check_range(0, 1, "warmup")


@dataclass(frozen=True)
class ValConfig(ConfigGroup):
    """Validation during training. It never reads a test split.

    Args:
        data: The data sets whose val splits are scored. Default: those trained on.
        metric: The score that picks the best model.
        every: Steps between validations; 0 for the end only. Default: a quarter of the run.
        max_samples: The most samples scored in each data set.
        at_start: Also score a new model before its first step. With model.init or solved heads it always is.
        classes: The classes that zero-shot scores, by id or name. Default: all.
        min_positives: Leave classes with fewer positives in the val split out of the mean AUC. Default: 10, or fewer
            if no class has that many.
        multi_label_share: Score AUC, and not accuracy, if more than this share of the labelled samples have other than
            exactly one class.
        texts: A retrieval query is each text of a sample, or all of them joined. auto joins only a report's sentences.
        features: Precision compares image with image by the model's embedding, or by its backbone's output.
        keep_leaked: Also score the samples that the model trains on, or that model.init has trained on.
        hold_out: The share of val's groups that validation never reads. A data set with no test split gets its verdict
            on them.
    """

    prefix = "val."

    data: list[DataConfig] | None = None
    metric: str = "val/score"
    every: int | None = None
    max_samples: int = 5000
    at_start: bool = False
    classes: list[str] | None = None
    min_positives: int | None = None
    multi_label_share: float = 0.05
    texts: Literal["auto", "each", "whole"] = "auto"
    features: Literal["embedding", "backbone"] = "embedding"
    keep_leaked: bool = False
    hold_out: float = 0.0

    def scoring_rules(self) -> dict[str, Any]:
        """The keys that decide what a score means. Scores under other values do not compare."""
        names = ("classes", "min_positives", "multi_label_share", "texts", "features", "keep_leaked", "hold_out")
        return {f"val.{name}": getattr(self, name) for name in names}

    def __post_init__(self) -> None:
        if self.data is not None:
            self._set(data=DataConfig.list_of(self.data))
        if self.classes is not None:
            classes = self.classes if isinstance(self.classes, list | tuple) else [self.classes]
            self._set(classes=list(map(str, classes)))
        self._check_range(1, math.inf, "min_positives")
        self._check_range(0, 1, "multi_label_share")
        self._check_range(0, 0.9, "hold_out")
        self._check_range(0, math.inf, "every")
        self._check_range(2, math.inf, "max_samples")


def demo_dataset() -> Location:
    """Where the demo's data set is, once a run has made it."""
    return home() / "demo" / "emoji"


def image_encoder_name(name: str) -> str:
    """As `absolute_if_there`, but a folder that is only named like a timm model does not hide that model."""
    return absolute_if_there(name) if Path(name, "preprocessor_config.json").expanduser().is_file() else name


def absolute_if_there(name: str) -> str:
    """A name on the model hub stays as it is. A path is made absolute, since workers start in other folders."""
    place = Location(name)
    return str(place) if place.is_remote or place.exists() else str(name)
