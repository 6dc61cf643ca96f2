"""The private attention kernels of torch, and merging partial attention results."""

import pytest
import torch

from tapp_dspy.engine import kernels


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.mark.parametrize("device", ["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def test_fused_kernel_matches_reference(device):
    q, k, v = (torch.randn(2, length, 3, 16, device=device) for length in (5, 32, 32))
    mask = torch.zeros(2, 1, 5, 32, device=device)
    mask[0, ..., 20:] = -torch.inf
    expected = kernels.attend_reference(*(x.transpose(1, 2) for x in (q, k, v)), mask)
    for actual, reference in zip(kernels.attend(q, k, v, mask), expected, strict=True):
        torch.testing.assert_close(actual, reference.transpose(1, 2), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kv_class", [kernels.PrefixKV, kernels.CenteredPrefixKV])
@pytest.mark.parametrize(("bias", "scale"), [(0, 1), (50, 1), (0, 30)])  # the last overflows exp
def test_merged_attention_equals_full_attention(kv_class, bias, scale):
    q, kv = torch.randn(700, 2, 8) * scale, torch.randn(1, 500, 2, 2, 8)
    kv[:, :, 0] += bias
    merged = [x[0] for x in kernels.attend(q[None], *kv[:, 490:].unbind(2))]
    kv_class(kv[:, :490]).merge_attention(0, q, *merged)
    for actual, expected in zip(merged, kernels.attend(q[None], *kv.unbind(2)), strict=True):
        torch.testing.assert_close(actual, expected[0], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("scale", [1, 30])
def test_matmul_attention_matches_fused_kernel(scale, monkeypatch):
    monkeypatch.setattr(kernels, "_is_matmul_faster", lambda *_: True)
    q, k, v = torch.randn(3, 2, 800, 2, 8)
    mask = torch.full((2, 1, 800, 800), -torch.inf).triu(1)
    arguments = q * scale, k + 20, v, mask
    expected = kernels.attend(*arguments)
    torch.testing.assert_close(kernels.attend_suffix(*arguments), expected, atol=1e-3, rtol=1e-3)
