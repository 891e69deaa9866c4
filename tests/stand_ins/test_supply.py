"""When a stand-in is supplied, and what is said when there is none."""

import importlib.util

import pytest
from helpers import command, run, script

pytestmark = pytest.mark.slow
lacks_triton = pytest.mark.skipif(
    bool(importlib.util.find_spec("triton")), reason="it is installed"
)


def launch(tmp_path, code, **settings):
    return command("-m", "mpsshim", "run", script(tmp_path / "train.py", code), **settings)


@pytest.mark.installation
def test_only_what_is_named_and_absent_is_supplied(tmp_path):
    script(tmp_path / "xformers.py", "is_real = True")
    code = """
        import flash_attn.flash_attn_interface, importlib.util, xformers
        assert xformers.is_real and flash_attn.flash_attn_func
        assert not importlib.util.find_spec("mamba_ssm")
    """
    launch(tmp_path, code, MPSSHIM_STAND_INS=" Flash-Attn; xformers", MPSSHIM_STRICT="patches")
    run("import mpsshim, flash_attn", status=1, MPSSHIM_STAND_INS="xformers")
    run("import mpsshim, flash_attn", status=1, MPSSHIM_STAND_INS="1", MPSSHIM="0")
    assert (
        "did you mean flash_attn?"
        in run("import mpsshim", MPSSHIM_STAND_INS="flashattention").stderr
    )


@pytest.mark.installation
@pytest.mark.parametrize(
    ("code", "chosen", "hint"),
    [
        (
            "from flash_attn.bert_padding import pad_input",
            "",
            "set MPSSHIM_STAND_INS=flash_attn to",
        ),
        (
            "import torch, xformers.ops",
            "flash_attn",
            "set MPSSHIM_STAND_INS=flash_attn,xformers to",
        ),
        ("import mamba_ssm", "1", "mamba_ssm is made for NVIDIA's GPUs, and has no stand-in"),
        ("try: import apex\nexcept ImportError: raise OSError('no apex')", "", "has no stand-in"),
    ],
)
def test_an_import_error_gets_a_hint(code, chosen, hint, tmp_path):
    assert hint in launch(tmp_path, code, status=1, MPSSHIM_STAND_INS=chosen).stderr


@pytest.mark.installation
def test_an_import_that_is_only_tried_gets_none(tmp_path):
    code = "try: import flash_attn\nexcept ImportError: print('plain')"
    done = launch(tmp_path, code)
    assert (done.stdout, done.stderr) == ("plain\n", "")


@lacks_triton
@pytest.mark.parametrize("first", ["triton", "torch"])
def test_triton_kernels_can_be_defined_and_torch_never_sees_it(first, tmp_path):
    """As in https://github.com/vasqu/mamba2-torch/issues/6."""
    code = f"""
        import {first}, triton, triton.language as tl, torch
        from triton.language.extra.libdevice import rsqrt

        @triton.autotune([triton.Config(dict(N=triton.next_power_of_2(5)), num_warps=2)], key=[])
        @triton.heuristics(dict(EVEN=lambda args: True))
        @triton.jit(do_not_specialize=["x"])
        def scan(x, N: tl.constexpr, dtype: tl.constexpr = tl.float32):
            tl.store(x, rsqrt(tl.load(x)))

        halves = torch.compile(lambda x: x.cumprod(0), fullgraph=True)(torch.full((3,), 0.5, device="mps"))
        assert halves.tolist() == [0.5, 0.25, 0.125]
        from torch.utils._triton import has_triton_package
        assert not has_triton_package()
        scan[(triton.cdiv(3, 2),)](halves)
    """
    said = launch(
        tmp_path, code, status=1, MPSSHIM_STAND_INS="triton", MPSSHIM_STRICT="patches"
    ).stderr
    assert "the triton kernel __main__.scan cannot run" in said
    assert "stood in for triton.jit (once)" in said
