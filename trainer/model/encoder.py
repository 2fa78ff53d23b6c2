"""The one way to run a model's towers without training them: in batches, on their device, in a chosen precision."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol

import torch
from PIL import Image
from torch import Tensor

from infra.devices import is_out_of_memory, reliable_kernels
from infra.errors import Failure
from trainer.model.architecture import Architecture
from trainer.model.devices import DTYPES, autocast, fastest_precision
from trainer.model.preprocess import stack
from trainer.model.tokens import TextTokenizer, Tokens

Side = Literal["image", "text"]

# A GPU wants few launches, and a CPU wants activations that stay near its cache.
AT_ONCE = {"cuda": {"image": 256, "text": 256}, "mps": {"image": 64, "text": 256}, "cpu": {"image": 32, "text": 128}}
PIXELS_AT_ONCE = 256 * 224**2  # so that larger pictures come in smaller batches
MIN_COSINE = 0.99  # of a tower's features with their fp32 values, for `auto` to choose a faster precision
PROBE_TEXTS = ("A brown dog runs along the beach.", "The heart is normal in size, and there is no effusion.")


class Towers(Protocol):
    """What the encoder needs of a `DualEncoder`."""

    architecture: Architecture
    tokenize: TextTokenizer
    cosines_to_fp32: dict[tuple[Side, str], float]

    @property
    def device(self) -> torch.device: ...

    def inference(self) -> AbstractContextManager[None]: ...

    def reusing_activations(self, names: Sequence[str]) -> AbstractContextManager[None]: ...

    def image_features(self, pixels: Tensor) -> Tensor: ...

    def text_features(self, tokens: Tokens) -> Tensor: ...


class Encoder:
    """Gives features as float32 on the CPU, for one or more pictures or texts.

    Args:
        model: On the device where it is to run.
        precision: fp32, bf16, fp16 or auto. For each tower, auto is `fastest` if that keeps MIN_COSINE, or else fp32.
        batch_size: Pictures at once. Default: what suits the device.
        fastest: The precision that auto tries. Default: the device's fastest.
    """

    def __init__(
        self, model: Towers, precision: str = "auto", batch_size: int | None = None, fastest: str | None = None
    ) -> None:
        self.model, self.precision, self.fastest = model, precision, fastest or fastest_precision(model.device)
        self.at_once = batch_sizes(model.architecture, model.device.type, batch_size)

    def pixels(self, pixels: Tensor, names: Sequence[str] = ()) -> Tensor:
        """The features of squares at the model's size, as uint8 [N, 1 or 3, size, size]. Stored ones have `names`."""
        precision, size = self.precision_of("image"), self.at_once["image"]
        parts = (slice(start, start + size) for start in range(0, len(pixels), size))
        return torch.cat([self._encode("image", pixels[part], precision, names[part]) for part in parts])

    def texts(self, texts: Sequence[str]) -> Tensor:
        """The features of texts, batched in the order given. `by_length` gives the order that is quickest."""
        precision, size = self.precision_of("text"), self.at_once["text"]
        batches = (texts[start : start + size] for start in range(0, len(texts), size))
        return torch.cat([self._encode("text", batch, precision) for batch in batches])

    def precision_of(self, side: Side) -> str:
        """The precision that a tower computes in: fp32, bf16 or fp16."""
        if not self.needs_probe:
            return "fp32" if self.precision == "auto" else self.precision
        return self.fastest if self.cosine_to_fp32(side) >= MIN_COSINE else "fp32"

    @property
    def needs_probe(self) -> bool:
        """Whether the precision depends on `cosine_to_fp32`."""
        return self.precision == "auto" and self.fastest != "fp32"

    def cosine_to_fp32(self, side: Side) -> float:
        """How near a tower's features in `fastest` are to those in fp32, at worst. It is NaN if they overflow.

        The inputs are fixed, so that the choice does not depend on which data set came first.
        """
        known = self.model.cosines_to_fp32
        if (side, self.fastest) not in known:
            inputs = _probe_pixels(self.model.architecture.preprocess.size) if side == "image" else PROBE_TEXTS
            fast, exact = (self._encode(side, inputs, precision) for precision in (self.fastest, "fp32"))
            known[side, self.fastest] = float(torch.cosine_similarity(fast, exact).min())
        return known[side, self.fastest]

    def _encode(self, side: Side, batch: Any, precision: str, names: Sequence[str] = ()) -> Tensor:
        model, device = self.model, self.model.device

        def features(start: int, end: int) -> Tensor:
            if side == "text":
                return model.text_features(model.tokenize(batch[start:end]).to(device)).float().cpu()
            with model.reusing_activations(names[start:end]):
                return model.image_features(batch[start:end].to(device)).float().cpu()

        with model.inference(), reliable_kernels(), autocast(device, DTYPES[precision]):
            return _halving(features, 0, len(batch))


def batch_sizes(architecture: Architecture, device_type: str, images: int | None = None) -> dict[str, int]:
    """How many pictures and how many texts suit this kind of device at once, unless the user chose `images`."""
    sizes, fit = AT_ONCE[device_type], max(PIXELS_AT_ONCE // architecture.preprocess.size**2, 1)
    return sizes | {"image": images or min(sizes["image"], fit)}


def by_length(texts: Sequence[str]) -> tuple[list[str], list[int]]:
    """The distinct texts, short ones first, and the place among them of each given text.

    Batches of them need little padding, and do not depend on the given order.
    """
    distinct = sorted(set(texts), key=lambda text: (len(text), text))
    places = {text: place for place, text in enumerate(distinct)}
    return distinct, [places[text] for text in texts]


def _halving(encode: Callable[[int, int], Tensor], start: int, end: int) -> Tensor:
    """`encode(start, end)`, in halves while the GPU runs out of memory, as it may beside a model in training."""
    try:
        return encode(start, end)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    # Outside the handler, whose traceback would keep the failed batch's tensors.
    if (middle := (start + end) // 2) == start:
        raise Failure("The GPU has too little free memory to encode one sample. End what else uses it.")
    return torch.cat([_halving(encode, start, middle), _halving(encode, middle, end)])


def _probe_pixels(size: int) -> Tensor:
    """A colour picture and a grey one, each with edges, fine detail and smooth areas."""
    detail = Image.effect_mandelbrot((size, size), (-0.8, 0.05, -0.7, 0.15), 200)
    glow, ramp = (shape("L").resize((size, size)) for shape in (Image.radial_gradient, Image.linear_gradient))
    return stack([Image.merge("RGB", (detail, glow, ramp)), Image.blend(detail, glow, 0.5)])
