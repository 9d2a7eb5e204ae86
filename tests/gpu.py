"""A simulated GPU: it computes on the CPU and rejects the operations that CUDA rejects.

Torch's `meta` device has no values, so it cannot run data-dependent control flow.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

COPY_FUNCTIONS = {"to", "cpu", "cuda", "as_tensor", "tensor", "new_tensor"}
MATMUL_FUNCTIONS = {"matmul", "__matmul__", "__rmatmul__", "tensordot", "einsum"}


class SimulatedGpuTensor(Tensor):
    """A CPU tensor that reports its device as CUDA."""

    __torch_function__ = torch._C._disabled_torch_function_impl


class SimulatedGpu(TorchFunctionMode):
    """While this mode is active, `device="cuda"` creates `SimulatedGpuTensor` instances."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        on_gpu = any(isinstance(value, SimulatedGpuTensor) for value in tensors)
        if function == Tensor.device.__get__:
            return torch.device("cuda" if on_gpu else "cpu")
        if function in (torch.device, torch.autograd.grad):  # gradients follow their inputs
            return function(*args, **kwargs)
        if destination := _get_target_device(name, args, kwargs):
            return _call_on_device(
                function, args, kwargs, SimulatedGpuTensor if destination == "cuda" else Tensor
            )
        if not on_gpu:
            return function(*args, **kwargs)
        _check_cuda_constraints(name, args, tensors)
        result = function(*args, **kwargs)
        return tree_map_only(Tensor, lambda value: value.as_subclass(SimulatedGpuTensor), result)


def move_module(module, device):
    """Replace `Module.to`, which would discard the class that marks a tensor's device."""
    if torch.device(device).type == "cuda":
        for tensor in (*module.parameters(), *module.buffers()):
            tensor.__class__ = SimulatedGpuTensor
    return module


def _call_on_device(function, args, kwargs, tensor_class):
    """Call `function` without its device argument, and return the result as `tensor_class`."""
    moved = function.__name__ in COPY_FUNCTIONS and isinstance(args[0], SimulatedGpuTensor) != (
        tensor_class is SimulatedGpuTensor
    )
    if function.__name__ in ("to", "cuda"):
        dtypes = (getattr(value, "dtype", value) for value in args[1:])
        args = [args[0], *(value for value in dtypes if isinstance(value, torch.dtype))]
        function = Tensor.to
    result = function(*args, **kwargs | {"device": None} if "device" in kwargs else kwargs)
    return (result.clone() if moved else result).as_subclass(tensor_class)


def _get_target_device(name, args, kwargs):
    """Return the device type that a call requests for its result, or None."""
    candidates = [name, kwargs.get("device"), *(args[1:] if name == "to" else ())]
    if name in ("to", "new_tensor"):
        reference = args[1] if name == "to" else args[0]
        candidates += (
            ["cuda" if isinstance(reference, SimulatedGpuTensor) else "cpu"]
            if isinstance(reference, Tensor)
            else []
        )
    device_types = (
        str(value).partition(":")[0]
        for value in candidates
        if isinstance(value, str | torch.device)
    )
    return next(
        (device_type for device_type in device_types if device_type in ("cpu", "cuda")), None
    )


def _check_cuda_constraints(name, args, tensors):
    if name in ("numpy", "__array__"):
        raise TypeError("A tensor on the GPU cannot become a numpy array.")
    if name in MATMUL_FUNCTIONS and not tensors[0].is_floating_point():
        raise NotImplementedError("CUDA has no matrix product of integers.")
    if name in ("__getitem__", "__setitem__"):
        indices = tree_leaves(args[1])
        if not any(getattr(value, "ndim", 0) for value in indices):
            return  # a plain slice may be copied to or from either device
        # Index tensors may be on the CPU.
        on_gpu = (index for index in indices if isinstance(index, SimulatedGpuTensor))
        tensors = [value for value in (args[0], *on_gpu, *args[2:]) if isinstance(value, Tensor)]
    # Scalar tensors may be on the CPU.
    if name != "copy_" and any(
        value.ndim and not isinstance(value, SimulatedGpuTensor) for value in tensors
    ):
        raise RuntimeError(f"{name} received tensors on both the CPU and the GPU.")
