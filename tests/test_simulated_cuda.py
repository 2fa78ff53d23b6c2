"""The simulated device must be as strict as a card, or the tests that run on it show nothing."""

import pytest
import torch
from simulated_cuda import memory_limit, recorded
from torch.nn import functional as F
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("simulated")


def test_devices_do_not_mix():
    ones = torch.ones(2, device="cuda")
    assert (ones + torch.tensor(1)).tolist() == [2, 2]
    for other in ("cpu", "cuda:1"):
        with pytest.raises(RuntimeError, match="same device"):
            ones + torch.ones(2, device=other)
    with pytest.raises(TypeError, match="numpy"):
        ones.numpy()


@pytest.mark.parametrize(
    ("action", "syncs"),
    [
        (lambda x: x.sum().item(), 1),
        (lambda x: bool(x.all()), 1),
        (lambda x: x.tolist(), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x[[0, 1]], 1),
        (lambda x: x.nonzero(), 1),
        (lambda x: torch.tensor(1.0, device="cuda"), 1),
        (lambda x: torch.ones(2).pin_memory().cuda(), 1),
        (lambda x: torch.ones(2).cuda(non_blocking=True), 1),
        (lambda x: torch.ones(4).pin_memory()[2:].cuda(non_blocking=True), 0),
        (lambda x: torch.empty(2, pin_memory=True).copy_(x, non_blocking=True), 0),
        (lambda x: x[x.long()].where(x > 0, 0), 0),
    ],
)
def test_host_syncs_are_counted_by_line(action, syncs):
    x = torch.ones(2, device="cuda")
    with recorded() as work:
        action(x)
    assert work.syncs.total() == syncs
    assert all(line.endswith(f"test_simulated_cuda.py:{action.__code__.co_firstlineno}") for _, line in work.syncs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_casts(dtype):
    x = torch.ones(2, 2, device="cuda")
    with torch.autocast("cuda", dtype):
        assert (x @ x.T).dtype == dtype


def test_memory_runs_out_and_comes_back():
    with memory_limit(1000):
        held = torch.empty(200, device="cuda")[:1]
        assert held.isnan().all()
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(200, device="cuda")
        del held
        torch.empty(200, device="cuda")


def test_the_card_has_random_numbers_of_its_own():
    torch.manual_seed(0)
    on_host, first = torch.get_rng_state(), torch.rand(3, device="cuda")
    assert torch.equal(torch.get_rng_state(), on_host)
    torch.cuda.manual_seed(0)
    assert torch.equal(torch.rand(3, device="cuda"), first)


@pytest.mark.parametrize("options", [{"is_causal": True}, {"attn_mask": torch.tensor([[True, False, True]])}])
def test_attention_and_its_gradient_are_the_cpus(options):
    def on(device):
        inputs = torch.randn(3, 1, 2, 3, 4, generator=torch.Generator().manual_seed(0)).to(device).requires_grad_()
        moved = {name: value.to(device) if name == "attn_mask" else value for name, value in options.items()}
        out = F.scaled_dot_product_attention(*inputs, **moved)
        return out.cpu(), torch.autograd.grad(out.square().sum(), inputs)[0].cpu()

    assert_close(on("cuda"), on("cpu"))
