"""WiSE-FT (Wortsman et al. 2022): each weight is a mix of its trained value and the one that the run began with."""

import torch

from infra.errors import UserError
from trainer.model.build import build_model, names_code, seeded
from trainer.model.dual_encoder import DualEncoder
from trainer.model.tensors import checksum, read_tensors
from trainer.runs.folder import RunFolder
from trainer.training.head_init import set_heads


def mix_with_start(model: DualEncoder, name: str, share: float, trust_code: bool) -> None:
    """Make each weight of `model`, which was loaded from `name`, `share` of itself plus the rest of its first value.

    Raises:
        UserError: The model is not in its run folder, or what the run began with is gone or has changed.
    """
    if not (run := RunFolder.of_model(name)):
        raise UserError(
            f"--blend needs the run that trained {name}, to know its first weights. "
            "Give the model/, best/ or a checkpoint inside a run folder."
        )
    if names_code(run.config().model) and not trust_code:
        raise UserError(f"{run.config_file} names a module:Class tower. If you trust that code, give --trust_code.")
    first = _first_model(run, model).state_dict()
    with torch.no_grad():
        for key, tensor in model.state_dict().items():
            if tensor.is_floating_point():  # and not batch norm's count of batches
                tensor.lerp_(first[key], 1 - share)


def _first_model(run: RunFolder, trained: DualEncoder) -> DualEncoder:
    """The run's model at step 0, made again."""
    config = run.config()
    with seeded(config.seed):
        model = build_model(config.model, config.inputs, trained.architecture.preprocess.dicom)
    shapes = [{key: tensor.shape for key, tensor in each.state_dict().items()} for each in (model, trained)]
    if shapes[0] != shapes[1] or trained.first_checksum not in (None, checksum(model.state_dict())):
        origin = config.model.init or f"{config.model.image} and {config.model.text}"
        raise UserError(f"The weights of {origin} are not those that the run began with. Put those back to blend.")
    if config.model.head_init == "cca":
        if not run.cca_heads_file.is_file():
            raise UserError(f"{run.cca_heads_file} is missing, as in a sweep's trials. Train the run again to blend.")
        set_heads(model, read_tensors(run.cca_heads_file))
    return model
