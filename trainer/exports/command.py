"""What every export shares: it is written aside and checked, and only then moved to its place."""

import importlib
import os
from typing import Literal, get_args

from infra import console, env, home
from infra.errors import UserError, unknown
from infra.storage import Location
from infra.stored_folder import StoredFolder
from trainer.config.encoding import AnyModel, name_of

# Each is a module, trainer.exports.to_NAME. It has `write(model, folder)`; `use(folder)`, the line that shows how to
# load it; and LAST, the file without which nothing loads. It may have `write_history`, for its lineage and card.
Form = Literal["timm", "onnx", "mlflow", "model", "transformers"]


class ExportFolder(StoredFolder):
    """An export. `last` is the file that the form's own library looks for first."""

    WHAT, FLAG, FIRST, SEALED = "an export", "OUT", "export.json", False

    def __init__(self, location: Location, last: str) -> None:
        super().__init__(location)
        self.LAST = last


@env.applied()
def export(model: AnyModel, out: str | os.PathLike[str], *, to: Form, trust_code: bool = False) -> None:
    """Write a model in another form, as `unireco export` does. In Python, it may be one that `load_model` gave.

    Args:
        model: A model folder, or anything that model.init takes.
        out: A new folder.
        to: timm is the image backbone; onnx both encoders, with a script to run them; mlflow a model to serve;
            transformers a folder for AutoModel; model a model folder.
        trust_code: Import the module:Class encoders that the model names.
    """
    if to not in get_args(Form):
        raise unknown("form", to, get_args(Form))

    from trainer.model.build import open_model
    from trainer.model.dual_encoder import DualEncoder
    from trainer.model.fingerprint import fingerprint
    from trainer.model.folder import CARD

    form, place = importlib.import_module(f"trainer.exports.to_{to}"), home.output(out)
    folder = ExportFolder(place, form.LAST)
    folder.check({"form": to})  # before the model is loaded, which may take a download
    encoder = open_model(name_of(model), trust_code=trust_code)
    settings = {"form": to, "model": fingerprint(encoder)}
    if isinstance(model, DualEncoder) and fingerprint(model) != settings["model"]:
        raise UserError(f"The model has changed since it was loaded from {model.source}. Load it again to export it.")
    if encoder.predictor:  # two runs may keep the same weights, and calibrate them on other classes
        settings["predictor"] = encoder.predictor.digest()
    with folder.claim(settings):
        if folder.is_finished():
            # A file that has changed is not written again unasked, since the change may be the user's own.
            folder.verify(f"To export it again, delete {place / form.LAST}.", editable=[CARD])
            console.say(f"{place} is complete.")
        else:
            with folder.writing(settings) as aside:
                form.write(encoder, aside)
                if hasattr(form, "write_history"):
                    form.write_history(encoder, name_of(model), aside)
            console.say(f"Wrote {place}")
    console.say(f"Use it:  {form.use('ITS_LOCAL_COPY' if place.is_remote else str(place))}")
