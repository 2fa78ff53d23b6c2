"""The dual encoder: two towers, and a head on each that projects into one space."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from PIL import Image
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from infra import console
from infra.errors import UserError
from pipeline.formats.given_pictures import PATHS, as_picture, list_of_pictures, refuse_table
from pipeline.formats.images import load_image
from trainer.losses import normalize
from trainer.model.activations import ActivationCache
from trainer.model.architecture import Architecture, Defaults
from trainer.model.classifier import Classifier
from trainer.model.devices import autocast
from trainer.model.encoder import Encoder, Side, by_length
from trainer.model.heads import new_head
from trainer.model.heat_maps import Regions, score_cells, score_windows
from trainer.model.pooling import POOLINGS
from trainer.model.predictor import Predictor
from trainer.model.preprocess import stack
from trainer.model.prompts import Prompts, prompts_for_names
from trainer.model.tokens import TextTokenizer, Tokens

if TYPE_CHECKING:
    import pandas as pd


class ModelOutput(NamedTuple):
    """What a loss is given: two fp32 tensors [N, dim], not yet normalised. Row i of each is one triplet's."""

    image_embeds: Tensor
    text_embeds: Tensor


class DualEncoder(nn.Module):
    """An image tower and a text tower, each with a head. Users call `predict`, `embed_images` and `embed_texts`.

    "Features" are a tower's output, and "embeddings" its head's. `load_model` and `build_model` make one.

    Args:
        architecture: What the towers are, and how the heads and the inputs should be.
        image, text: The towers, as `trainer.model.towers` describes them.
        tokenizer: The text tower's.
        widths: Of the two towers' features. Default: each tower is run once, to learn its own.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        architecture: Architecture,
        image: nn.Module,
        text: nn.Module,
        tokenizer: Tokenizer,
        widths: tuple[int, int] | None = None,
    ) -> None:
        super().__init__()
        self.architecture, self.defaults = architecture, Defaults()
        self.predictor: Predictor | None = None  # as its folder holds it, and so only for the weights that were read
        self.source = ""  # what `load_model` was given
        self.precision = "fp32"  # of the methods that embed. A training step has its own.
        self.cosines_to_fp32: dict[tuple[Side, str], float] = {}  # by tower and precision, once measured
        self.activations: ActivationCache | None = None  # a run sets it for as long as it trains
        self.tokenize = TextTokenizer(tokenizer, architecture.max_tokens)
        self.image = image.to(memory_format=torch.channels_last)
        self.text = text
        for name in ("mean", "std"):
            values = torch.tensor(getattr(architecture.preprocess, name)).view(1, -1, 1, 1)
            self.register_buffer(name, 255 * values, persistent=False)
        self.image_width, self.text_width = widths or (
            self.features_of_images([Image.new("RGB", (8, 8))]).shape[1],
            self.features_of_texts(["a"]).shape[1],
        )
        kind, dim = architecture.head, architecture.dim
        self.image_head = new_head(kind, self.image_width, dim, architecture.image_hidden)
        self.text_head = new_head(kind, self.text_width, dim, architecture.text_hidden, architecture.text_landmarks)

    @property
    def device(self) -> torch.device:
        return self.mean.device

    @property
    def encoder(self) -> Encoder:
        return Encoder(self, self.precision)

    def forward(self, pixels: Tensor, texts: Tokens | Tensor) -> ModelOutput:
        """Embed N pictures, as pixels [N, 1 or 3, H, W] from 0 to 255, and their N texts, as tokens or features."""
        image_features = self.image_features(pixels)
        return self.forward_heads(image_features, texts if isinstance(texts, Tensor) else self.text_features(texts))

    def forward_heads(self, image_features: Tensor, text_features: Tensor) -> ModelOutput:
        """The rest of `forward`, for features that are at hand. The heads compute in fp32, also under autocast."""
        with autocast(image_features.device, torch.float32):
            return ModelOutput(self.image_head(image_features.float()), self.text_head(text_features.float()))

    def embed_images(self, images: Iterable[Any]) -> Tensor:
        """Embed pictures. The product of two embeddings is their cosine.

        Args:
            images: Any number of paths, bytes, Pillow images or uint8 arrays, or just one. A file may be any that
                `unireco shard` reads, DICOM included. Each is resized and normalised as the model was trained.

        Returns:
            Unit vectors, [images, dim], float32 on the CPU.

        Raises:
            ValueError: A file is missing, or is not a picture.
        """
        return self.project(self.image_head, self.features_of_images(list_of_pictures(images)))

    def embed_texts(self, texts: Iterable[str]) -> Tensor:
        """Embed texts, in the same space as pictures.

        Args:
            texts: Any number of strings, or just one. A long one is cut at `architecture.max_tokens`.

        Returns:
            Unit vectors, [texts, dim], float32 on the CPU.
        """
        refuse_table(texts)
        return self.project(self.text_head, self.features_of_texts([texts] if isinstance(texts, str) else list(texts)))

    def classify(
        self, images: Iterable[Any], classes: Sequence[str] | None = None, prompts: str | Sequence[str] | None = None
    ) -> Tensor:
        """Zero-shot scores [images, classes], float32 on the CPU. They rise with the class, but are no probabilities.

        Args:
            images: As in `embed_images`.
            classes: A name for each class. Default: the model's own, in the order of `defaults.classes`.
            prompts: "photo", "chest", "chest-pairs", "chest-reports", a file with one template a line, or a list of
                templates. Default: the model's own, or else those that suit the names.

        Raises:
            ValueError: An image cannot be read, a name is empty, or a template has no {}.
        """
        weights = self._zero_shot(classes, prompts).weight
        return (self.embed_images(images).double() @ weights.T).float()

    def predict(
        self, images: Iterable[Any], classes: Sequence[str] | None = None, prompts: str | Sequence[str] | None = None
    ) -> "pd.DataFrame":
        """The table that `unireco predict` writes, with a row for each picture.

        Args:
            images: As in `embed_images`. A pandas Series gives the table its index.
            classes, prompts: As in `classify`. With either, or for a model that no run has calibrated, the table has
                the scores of `classify` in place of probabilities, and nothing is predicted.

        Returns:
            `id`, which is the picture's path or else its position; each class's probability; `predicted`, or
            `predicted_NAME` for each attribute; and `unlike_training`, which marks the pictures that get no prediction.

        Raises:
            ValueError: An image cannot be read, or neither the model nor `classes` names a class.
        """
        import pandas as pd

        predictor, pictures, rows = self.predictor, list_of_pictures(images), []
        if not (predictor and predictor.classifier.classes) or classes is not None or prompts is not None:
            classifier = self._zero_shot(classes, prompts)
            predictor = replace(predictor, classifier=classifier) if predictor else Predictor(classifier)
        ids = [str(picture) if isinstance(picture, PATHS) else at for at, picture in enumerate(pictures)]
        size, dicom = self.encoder.at_once["image"], self.architecture.preprocess.dicom
        with console.progress("Predicting", len(pictures)) as report:
            for start in range(0, len(pictures), size):
                some = [predictor.as_stored(as_picture(picture), dicom) for picture in pictures[start : start + size]]
                features = self.features_of_images(some)
                rows += predictor.rows(ids[start : start + size], self.project(self.image_head, features), features)
                report(len(rows))
        return pd.DataFrame(rows, images.index if isinstance(images, pd.Series) else None, predictor.columns())

    def heat_map(self, image: Any, phrase: str) -> Tensor:
        """Where a phrase applies: [height, width] of the upright image, float32 on the CPU, from 0 to 1.

        Each map is stretched to that range, so it says where the phrase fits best, and not whether it fits.

        Args:
            image: One image, as in `embed_images`.
            phrase: The words to look for.

        Raises:
            ValueError: The image cannot be read, or the phrase is empty.
        """
        if not isinstance(phrase, str) or not phrase.strip():
            raise UserError(f"phrase is {phrase!r}. Give the words to look for, such as 'a red bus'.")
        return self.score_regions(self._decode(image), self.embed_texts([phrase])).heat_map(0)

    def score_regions(
        self, picture: Image.Image, weights: Tensor, space: str = "embedding", encoder: Encoder | None = None
    ) -> Regions:
        """What heat maps are made from, for `weights` [Q, width] on the embedding or on the "backbone"."""
        head, encoder = self.image_head if space == "embedding" else None, encoder or self.encoder
        with self.inference():
            if not self.architecture.image.grid:
                return score_windows(encoder, picture, head, weights.float())
            return score_cells(encoder, picture, head, weights.float(), self.usual_features())

    def usual_features(self) -> Tensor:
        """The mean of the training pictures' unit features. Raises UserError if the model's folder has none."""
        if not (self.predictor and self.predictor.outliers):
            raise UserError(
                "This model has no heat maps. With an image_grid they need a summary of its training pictures, which "
                "its folder lacks. Ask for no maps, or train it again on data with a val split."
            )
        return self.predictor.outliers.mean

    def features_of_images(self, images: Sequence[Any]) -> Tensor:
        """The image tower's output [N, width], for images as in `embed_images`."""
        if not images:
            return torch.empty(0, self.image_width)
        encoder, square = self.encoder, self.architecture.preprocess.square
        size = encoder.at_once["image"]
        batches = (images[start : start + size] for start in range(0, len(images), size))
        return torch.cat([encoder.pixels(stack([square(self._decode(image)) for image in some])) for some in batches])

    def features_of_texts(self, texts: Sequence[str]) -> Tensor:
        """The text tower's output [N, width]."""
        for number, text in enumerate(texts):
            if not isinstance(text, str):
                raise UserError(f"Text number {number} is a {type(text).__name__}, not a string. Drop empty cells.")
        distinct, places = by_length(texts)
        return self.encoder.texts(distinct)[places] if texts else torch.empty(0, self.text_width)

    def project(self, head: nn.Module, features: Tensor) -> Tensor:
        """Unit embeddings on the CPU, from features and the head that they belong to."""
        with self.inference():
            return normalize(head(features.to(self.device))).cpu()

    def image_features(self, pixels: Tensor) -> Tensor:
        """The image tower's output [N, width], for pixels [N, 1 or 3, H, W] from 0 to 255."""
        layout = torch.contiguous_format if pixels.is_mps else torch.channels_last  # see GradCache on mps
        return self.image(((pixels - self.mean) / self.std).contiguous(memory_format=layout))

    def reusing_activations(self, names: Sequence[str]) -> AbstractContextManager[None]:
        """Around a pass over stored pictures, given by their `picture_name`, so that `activations` can serve it."""
        return self.activations.standing_in(names) if self.activations and names else nullcontext()

    def text_features(self, tokens: Tokens) -> Tensor:
        """The text tower's pooled output [N, width], for the N texts that were tokenised."""
        text: Any = self.text
        states = text.forward_packed(tokens) if getattr(text, "packs", False) else text(tokens.ids, tokens.mask)
        return self.pool(states, tokens.mask).index_select(0, tokens.inverse)

    def pool(self, states: Tensor, mask: Tensor) -> Tensor:
        """From states [N, L, width] and their mask [N, L] to [N, width]. States that a tower has pooled pass."""
        return states if states.ndim == 2 else POOLINGS[self.architecture.text_pooling](states, mask)

    def train(self, mode: bool = True) -> Self:
        """As `nn.Module.train`, but frozen layers stay in eval mode: no dropout, and no new batch statistics."""
        super().train(mode)
        for module in self.modules() if mode else ():
            has_weights = next(module.parameters(), None) is not None
            if has_weights and not any(parameter.requires_grad for parameter in module.parameters()):
                module.eval()
        return self

    def _zero_shot(self, classes: Sequence[str] | None, prompts: str | Sequence[str] | None) -> Classifier:
        if classes is None:
            ids, names = list(self.defaults.classes), list(self.defaults.classes.values())
        else:
            ids = names = [classes] if isinstance(classes, str) else list(classes)
        if not names or not all(name.strip() for name in names):
            raise UserError(f"classes is {names!r}. Give a name for each class, such as ['dog', 'cat'].")
        templates = prompts_for_names(names, self.defaults.prompts) if prompts is None else Prompts.of(prompts)
        return Classifier(ids, "embedding", templates.class_weights(names, self.embed_texts), torch.zeros(len(ids)))

    def _decode(self, image: Any) -> Image.Image:
        return load_image(as_picture(image), dicom=self.architecture.preprocess.dicom)

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Eval mode and no gradients, for the length of the block."""
        was_training = self.training
        self.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.train(was_training)


def batch_norms(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, _BatchNorm)]
