import pytest
import torch
from safetensors.torch import load_file, save_file

from infra.errors import Damaged
from infra.storage import Location
from trainer.model.tensors import read_tensors, write_tensors

TENSORS = {
    "a": torch.arange(6.0).view(2, 3),
    "b": torch.tensor(7),
    "c": torch.tensor([True, False]),
    "d": torch.ones(2, dtype=torch.bfloat16),
    "e": torch.empty(0, 4),
}


@pytest.fixture
def file(tmp_path):
    write_tensors(Location(tmp_path / "some.safetensors"), TENSORS)
    return tmp_path / "some.safetensors"


def test_we_and_other_programs_read_what_was_written(file):
    torch.testing.assert_close(read_tensors(Location(file)), TENSORS)
    torch.testing.assert_close(load_file(file), TENSORS)


def test_a_file_without_a_checksum_opens(file):
    save_file(TENSORS, file, metadata={"format": "pt"})
    torch.testing.assert_close(read_tensors(Location(file)), TENSORS)


def test_every_flipped_byte_and_every_cut_is_noticed(file):
    whole = file.read_bytes()
    for place in range(len(whole)):
        flipped = [whole[:place] + bytes([whole[place] ^ bits]) + whole[place + 1 :] for bits in (0x01, 0xFF)]
        for damaged in (*flipped, whole[:place]):
            file.write_bytes(damaged)
            with pytest.raises(Damaged, match=file.name):
                read_tensors(Location(file))
