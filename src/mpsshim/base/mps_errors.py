"""The backend's error messages, as regular expressions. Patches and hints recognise them here."""

FLOAT64 = (
    r"MPS framework doesn't support float64|float64 is not supported on MPS"
    r"|Trying to convert (Complex)?Double to the MPS backend|Undefined type (Complex)?Double"
)
UNSUPPORTED_DTYPE = (
    r"Trying to convert Float8\w+ to the MPS backend|Undefined type Float8"
    r"|MPS BFloat16 is only supported on"
)
# Python turns the TypeError of an operator's kernel into this.
OPERAND_TYPES = (
    r"not supported between instances of 'Tensor'|unsupported operand type.*'Tensor' and 'Tensor'"
)
MISSING_OP = r"is not currently implemented for the MPS device"
REFUSED_INPUT = (
    r"Adaptive pool MPS|Output channels > 65536|ConvTranspose 3D .*not supported on MPS"
    r"|MPS: Unsupported|MPS device does not support \w+ for non-float"
    r"|MPS does not support \w+ op with int64|[Yy]et (not )?supported for complex"
    r"|Scatter reduce mean mode|convolution(_backward)?_overrideable"
    r"|forward AD with (linear|max_pool2d) |max_pool2d .* is not infinitely differentiable"
    r"|Failed to create function state object for|Convolution is supported only for Floating types"
    r"|MPS doesn't support complex types|Only float is supported!|not supported for complex"
    r"|for complex is not supported for MPS|MPS (currently |only )?supports float"
    r"|: Unsupported (Bicubic|Nearest)|Placeholder tensor is empty!|larger than INT_MAX"
    r"|LSTM with projections is not|for MPS does not support torch\.|not supported for torch\.int64"
    r"|MPS device does not support addbmm|dot op doesn't support int64|Expected non int64 dtype"
    r"|torch\.int32 is only supported on MacOS|Expected elements\.dtype\(\) == test_elements"
    r"|scatter_reduce\(amin/amax\) on int64|(var|std) does not support automatic differentiation"
)
OUT_OF_MEMORY = r"MPS.*out of memory|Invalid buffer size: |CommandBufferCallbackErrorOutOfMemory"
NOT_COMPILED = (
    r"Unknown device for graph fuser|Device mps not supported|Unsupported device type: mps"
    r"|_mps_compileShader|Metal shaders"
)
KERNEL_BUG = r"view size is not compatible|for MPS does not support dropout"
GENERATOR = (
    r"Expected a 'mps(:0)?' (device type for generator|generator device) but found 'cpu'"
    r"|Expected a 'cpu' (device type for generator|generator device) but found 'mps"
)
TORCH_API = (
    rf"{GENERATOR}|invalid type: 'torch\.mps\.|unsupported (autocast device_type 'mps'|scalarType)"
    r'|tensor on device "cpu" to a storage on different device "mps'
)
MIXED_DEVICES = (
    r"same device|Placeholder storage has not been allocated|Passed CPU tensor to MPS op"
    r"|Tensor for argument .* is on \S+,? but expected|Expected tensor to have \S+ Device"
    r"|Input type \(.*\) and (weight|bias) type \(.*\) should be the same"
    r"|Tensor on device \S+ is not on the expected device|invalid gradient .* expected device"
    r"|'lengths' argument should be a 1D CPU"
    r"|Expected \S+\.is_mps\(\) to be true|needs to be mps layout"
)
NUMPY = r"can't convert \S+ device type tensor to numpy"
NO_CUDA = (
    r"Torch not compiled with CUDA enabled|Attempting to deserialize object on a CUDA device"
    r"|Found no NVIDIA driver|No CUDA GPUs are available|[Cc]annot initialize CUDA|without ATen_cuda"
    r"|not linked with support for cuda|type torch\.cuda\.\w+ not available|from the 'CUDA' backend"
    r"|Tried to instantiate dummy base class|has no attribute '_cuda_|Cannot access accelerator device"
    r"|doesn't have NCCL built in|ProcessGroupNCCL is only supported with GPUs"
)
# Errors of the CPU and of libraries, which float32 in place of float64 can cause.
AFTER_NARROWING = (
    r"(?i:double.*float|float.*double|float64.*float32|float32.*float64)|Jacobian mismatch"
    r"|not positive.definite|is singular|failed to converge|without overflow|underflow in dt"
)
