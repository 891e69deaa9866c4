"""Compare OpInfo results on the CPU, bit for bit, without the shim and with it."""

import hashlib
import itertools
import os
import subprocess
import sys
import warnings


def digests():
    import torch
    from opinfo import LEFT_OUT, database
    from torch.testing._internal.common_utils import set_rng_seed
    from torch.utils._pytree import tree_leaves

    for op, dtype in itertools.product(database.op_db, (torch.float32, torch.float64)):
        name = f"{op.name}.{op.variant_test_name}"
        unfit = (*LEFT_OUT, "empty", "resize", "lstsq")  # LAPACK's lstsq varies from run to run
        if dtype not in op.supported_dtypes("cpu") or any(word in name for word in unfit):
            continue
        set_rng_seed(0)
        digest = hashlib.sha256()
        for sample in itertools.islice(op.sample_inputs_func(op, "cpu", dtype, False), 3):
            for value in tree_leaves(op(sample.input, *sample.args, **sample.kwargs)):
                if isinstance(value, torch.Tensor):
                    value = (value.dtype, value.to_dense().tolist())  # repr gives every bit
                digest.update(repr(value).encode())
        print(name, dtype, digest.hexdigest())


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1:]:
        sys.exit(digests())
    plain, patched = (
        subprocess.check_output(
            [sys.executable, __file__, "child"], env={**os.environ, "MPSSHIM": shim}, text=True
        ).splitlines()
        for shim in "01"
    )
    different = [a for a, b in zip(plain, patched, strict=True) if a != b]
    print(*different, f"{len(plain)} results, {len(different)} differ", sep="\n")
