"""Small reductions of public MPS failure reports; each docstring is the report.

EXPECTED is what the CPU returns. Usage: python repros.py [device] [name prefix to skip ...]
"""

import io
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


def r01_module_buffer_from_array(dev):
    """https://github.com/pyro-ppl/pyro/issues/3437"""
    m = nn.Module()
    m.register_buffer("signature", torch.tensor(torch.arange(4, dtype=torch.float64).numpy()))
    return m.to(dev).signature * torch.full((4,), 2.0, device=dev)


def r02_nested_scalar_buffer(dev):
    """https://github.com/sbi-dev/sbi/pull/912"""
    base = nn.Module()
    base.register_buffer("log_norm", torch.tensor(1.5, dtype=torch.float64), persistent=False)
    flow = nn.ModuleDict({"base": base}).to(dev)
    return -torch.ones(3, device=dev) - flow["base"].log_norm


def r03_promote_then_cast(dev):
    """https://github.com/wesselb/neuralprocesses/issues/28"""
    y = torch.tensor([1.0, 2.0], device=dev)
    return y.to(torch.promote_types(y.dtype, torch.float64)).square().sum()


def r04_grad_scaler(dev):
    """https://github.com/pytorch/pytorch/issues/142397"""
    w = nn.Parameter(torch.ones(2, device=dev))
    opt, scaler = torch.optim.SGD([w], lr=0.25), torch.amp.GradScaler(torch.device(dev).type)
    scaler.scale(w.square().sum()).backward()
    scaler.step(opt)
    scaler.update()
    return w.detach()


def r06_double_module_to(dev):
    """https://github.com/unit8co/darts/issues/2326"""
    layer = nn.Linear(2, 1, bias=False).double()
    nn.init.constant_(layer.weight, 0.5)
    return layer.to(dev)(torch.ones(1, 2, dtype=torch.float64).to(dev)).detach()


def r07_as_tensor_array(dev):
    """https://github.com/ChaoningZhang/MobileSAM/pull/124"""
    points = torch.tensor([[0.25, 0.75]], dtype=torch.float64).numpy()
    return torch.as_tensor(points, device=dev)


def r09_complex128_to(dev):
    """https://github.com/orchidas/DiffGFDN/issues/3"""
    return torch.tensor([3 + 4j], dtype=torch.complex128).to(dev).abs()


def r13_from_numpy_to(dev):
    """https://github.com/pytorch/pytorch/issues/79019"""
    table = torch.arange(3, dtype=torch.float64).numpy()
    return torch.from_numpy(table).to(dev).float()


def r14_double_then_cpu(dev):
    """https://github.com/liuzhao1225/YouDub-webui/pull/74"""
    cost = torch.tensor([0.5, 1.5], device=dev)
    return cost.double().cpu().numpy().tolist()


def r20_load_float64_checkpoint(dev):
    """https://github.com/ACEsuit/mace-foundations/issues/14"""
    blob = io.BytesIO()
    torch.save({"w": torch.tensor([0.5, 2.0], dtype=torch.float64)}, blob)
    blob.seek(0)
    return torch.load(blob, map_location=dev)["w"]


def r23_normal_nan(dev):
    """https://github.com/pytorch/pytorch/issues/89127"""
    return sum(
        int(torch.normal(0.0, 1.0, (2_000_000,), device=dev).isnan().sum()) for _ in range(20)
    )


def r24_softplus_spline_slice(dev):
    """https://github.com/sbi-dev/sbi/issues/948"""
    packed = torch.linspace(-2, 2, 24, device=dev).reshape(2, 4, 3)
    return F.softplus(packed[:, 1:3].transpose(1, 2))


def r25_lgamma_expanded(dev):
    """https://github.com/pytorch/pytorch/issues/132605"""
    return torch.tensor([[2.0], [3.0], [4.0]], device=dev).expand(3, 4).lgamma()


def r27_gamma_log_prob(dev):
    """https://github.com/BayraktarLab/cell2location/issues/384"""
    prior = torch.distributions.Gamma(torch.tensor(3.0, device=dev), torch.tensor(1.0, device=dev))
    return prior.expand([2, 3]).log_prob(torch.full((2, 3), 2.0, device=dev))


def r28_non_blocking_temporary(dev):
    """https://github.com/huggingface/transformers/pull/43042"""
    moved = [torch.full((64,), float(i)).to(dev, non_blocking=True) for i in range(6)]
    return torch.stack(moved).mean(1)


def r29_sdpa_permuted(dev):
    """https://github.com/PriorLabs/TabPFN/pull/888"""
    x = torch.arange(84 * 3 * 3 * 64.0).sin().reshape(84, 3, 3, 64).to(dev).transpose(1, 2)
    return F.scaled_dot_product_attention(x, x, x)[::28, :, 1, 5]


def r30_to_cpu_float64(dev):
    """https://github.com/pytorch/pytorch/issues/197715"""
    x = torch.tensor([1.0, 2.0, 3.0], device=dev)
    return torch.stack([x.to("cpu", torch.float64), torch.zeros(3, dtype=torch.float64).copy_(x)])


def r31_addcdiv_transposed(dev):
    """https://github.com/pytorch/pytorch/issues/118115"""
    w = torch.zeros(3, 2, device=dev).t()
    top = torch.arange(6.0, device=dev).reshape(2, 3)
    return w.addcdiv_(top, torch.full_like(top, 2.0)).addcmul_(top, top)


def r41_cholesky(dev):
    """https://github.com/alan-turing-institute/autoemulate/issues/690"""
    return torch.linalg.cholesky(torch.tensor([[4.0, 2.0], [2.0, 5.0]], device=dev))


def r46_sparse_buffer(dev):
    """https://github.com/jhj0517/Whisper-WebUI/issues/276"""
    m = nn.Module()
    m.register_buffer("heads", torch.eye(2, dtype=torch.bool).to_sparse())
    return m.to(dev).heads.to_dense()


def r48_lstsq(dev):
    """https://github.com/KindXiaoming/pykan/issues/199"""
    a = torch.tensor([[1.0, 0.0], [1.0, 1.0], [1.0, 2.0]], device=dev)
    return torch.linalg.lstsq(a, torch.tensor([[1.0], [3.0], [5.0]], device=dev)).solution


def r49_conv_transpose3d(dev):
    """https://github.com/MIC-DKFZ/nnUNet/issues/1862"""
    return F.conv_transpose3d(
        torch.ones(1, 1, 2, 2, 2, device=dev), torch.ones(1, 1, 2, 2, 2, device=dev)
    ).sum()


def r50_embedding_cpu_weight(dev):
    """https://github.com/huggingface/sentence-transformers/issues/2800"""
    table = torch.arange(6.0).reshape(3, 2)
    return F.embedding(torch.tensor([2, 0], device=dev), table)


def r51_linear_cpu_input(dev):
    """https://github.com/Shakker-Labs/ComfyUI-IPAdapter-Flux/issues/13"""
    return F.linear(torch.ones(1, 3), torch.full((2, 3), 0.5, device=dev))


def r59_add_mixed_precision(dev):
    """https://github.com/kijai/ComfyUI-SUPIR/issues/74"""
    return torch.ones(2, 3, device=dev) + torch.full((3,), 0.5, dtype=torch.float16, device=dev)


def r73_float8_to(dev):
    """https://github.com/Comfy-Org/ComfyUI/issues/12202"""
    return torch.tensor([0.5, 2.0]).to(torch.float8_e4m3fn).to(dev).float()


def r77_adaptive_pool_uneven(dev):
    """https://github.com/pytorch/pytorch/issues/97109"""
    return F.interpolate(
        torch.arange(25.0, device=dev).reshape(1, 1, 5, 5), size=(2, 2), mode="area"
    )


def r83_autocast_disabled(dev):
    """https://github.com/huggingface/transformers/issues/29431"""
    x = torch.ones(2, 2, device=dev)
    with torch.autocast(x.device.type, enabled=False):
        return x @ x


def r85_shuffle_default_device(dev):
    """https://github.com/pytorch/pytorch/issues/110820"""
    with torch.device(dev):
        return sorted(int(b) for b in DataLoader(range(4), shuffle=True))


def r86_type_string(dev):
    """https://github.com/qubvel-org/segmentation_models.pytorch/issues/1198"""
    like = torch.zeros(1, device=dev)
    return torch.tensor([1, 0], device=dev).type(like.type())


EXPECTED = {
    "r01_module_buffer_from_array": [0.0, 2.0, 4.0, 6.0],
    "r02_nested_scalar_buffer": [-2.5, -2.5, -2.5],
    "r03_promote_then_cast": 5.0,
    "r04_grad_scaler": [0.5, 0.5],
    "r06_double_module_to": [[1.0]],
    "r07_as_tensor_array": [[0.25, 0.75]],
    "r09_complex128_to": [5.0],
    "r13_from_numpy_to": [0.0, 1.0, 2.0],
    "r14_double_then_cpu": [0.5, 1.5],
    "r20_load_float64_checkpoint": [0.5, 2.0],
    "r23_normal_nan": 0,
    "r24_softplus_spline_slice": [
        [[0.205414, 0.325142], [0.240079, 0.376525], [0.279821, 0.434415]],
        [[1.043111, 1.410256], [1.159134, 1.544427], [1.281664, 1.683675]],
    ],
    "r25_lgamma_expanded": [
        [0.0, 0.0, 0.0, 0.0],
        [0.693147, 0.693147, 0.693147, 0.693147],
        [1.791759, 1.791759, 1.791759, 1.791759],
    ],
    "r27_gamma_log_prob": [[-1.306853, -1.306853, -1.306853], [-1.306853, -1.306853, -1.306853]],
    "r28_non_blocking_temporary": [0.0, 1.0, 2.0, 3.0, 4.0, 5.0],
    "r29_sdpa_permuted": [
        [0.794347, -0.244919, -0.986198],
        [0.957577, 0.634562, -0.460438],
        [0.340406, 0.996616, 0.4409],
    ],
    "r30_to_cpu_float64": [[1.0, 2.0, 3.0], [1.0, 2.0, 3.0]],
    "r31_addcdiv_transposed": [[0.0, 1.5, 5.0], [10.5, 18.0, 27.5]],
    "r41_cholesky": [[2.0, 0.0], [1.0, 2.0]],
    "r46_sparse_buffer": [[True, False], [False, True]],
    "r48_lstsq": [[1.0], [2.0]],
    "r49_conv_transpose3d": 64.0,
    "r50_embedding_cpu_weight": [[4.0, 5.0], [0.0, 1.0]],
    "r51_linear_cpu_input": [[1.5, 1.5]],
    "r59_add_mixed_precision": [[1.5, 1.5, 1.5], [1.5, 1.5, 1.5]],
    "r73_float8_to": [0.5, 2.0],
    "r77_adaptive_pool_uneven": [[[[6.0, 8.0], [16.0, 18.0]]]],
    "r83_autocast_disabled": [[2.0, 2.0], [2.0, 2.0]],
    "r85_shuffle_default_device": [0, 1, 2, 3],
    "r86_type_string": [1.0, 0.0],
}


def matches(got, want):
    """Compare values only: a shim may return float32 where CPU returns float64."""
    if not torch.is_tensor(got):
        return got == want
    got, want = got.detach().cpu().double(), torch.tensor(want, dtype=torch.float64, device="cpu")
    return got.shape == want.shape and torch.allclose(got, want, rtol=1e-4, atol=1e-4)


if __name__ == "__main__":
    device, failed = (sys.argv[1:] or ["cpu"])[0], 0
    cases = {
        name: want for name, want in EXPECTED.items() if not name.startswith(tuple(sys.argv[2:]))
    }
    for name, want in cases.items():
        try:
            problem = None if matches(globals()[name](device), want) else "wrong result"
        except Exception as error:
            problem = f"{type(error).__name__}: {str(error).splitlines()[0][:120]}"
        if problem:
            failed += 1
            print(name, problem)
    print(f"{len(cases) - failed}/{len(cases)} match on {device}")
    sys.exit(bool(failed))
