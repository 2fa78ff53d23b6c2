"""Safetensors files that carry their own checksum, in the header's metadata, where other readers pass over it."""

import zlib
from collections.abc import Mapping

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from infra.errors import Damaged, StorageError
from infra.storage import Location

KEY, METHOD = "checksum", "crc32:"


def snapshot(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Contiguous copies on the CPU, which training cannot change and safetensors can write."""
    layout = torch.contiguous_format
    return {name: tensor.detach().to("cpu", copy=True, memory_format=layout) for name, tensor in tensors.items()}


def write_tensors(file: Location, tensors: Mapping[str, Tensor]) -> None:
    """Write contiguous tensors and their checksum. The file appears whole or not at all."""
    with file.writing() as partial:
        partial.touch()
        mode = partial.stat().st_mode
        try:
            save_file(dict(tensors), partial, metadata={KEY: checksum(tensors)})
        except SafetensorError as error:
            raise StorageError(f"Could not write {file}: {error}.") from error
        partial.chmod(mode)  # safetensors makes its files private, whatever the umask


def read_tensors(file: Location) -> dict[str, Tensor]:
    """The file's tensors, on the CPU. A file with no checksum, as in format 1's first folders, is taken as it is.

    Raises:
        Damaged: The file is missing, is cut short, or is not as it was written.
    """
    if not file.is_file():
        raise Damaged(file, "it is missing")
    with file.local_file() as path:
        try:
            with safe_open(path, "pt") as opened:
                metadata, names = opened.metadata() or {}, opened.keys()
                tensors = {name: opened.get_tensor(name) for name in names}
        except (SafetensorError, RuntimeError) as error:
            raise Damaged(file, f"it is cut short, or its header is garbled: {error}") from None
    # Found by its key or by its value, so that damage to either cannot make the file pass for an unchecked one.
    stored = {key: value for key, value in metadata.items() if key == KEY or value.startswith(METHOD)}
    if stored and stored != {KEY: checksum(tensors)}:
        raise Damaged(file, "it does not match its checksum")
    return tensors


def checksum(tensors: Mapping[str, Tensor]) -> str:
    """A CRC-32 of the names, types, shapes and values. It finds accidents, not forgeries, at gigabytes a second."""
    crc = 0
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        if tensor.numel():
            crc = zlib.crc32(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data, crc)
    return f"{METHOD}{crc:08x}"
