"""Selection of the torch device and of batch sizes."""

import torch

from bids_app.errors import UsageError

CPU_BATCH_VALUES = 2**20  # 4 MB of float32: a batch and its temporaries stay in the cache
BYTES_PER_VALUE = 4 * 16  # float32, with room for 16 temporaries of a batch's size
GPU_MEMORY_FRACTION = 0.25  # of the free memory: other workers may be sizing their batches too


def select_device(name: str | torch.device) -> torch.device:
    """Resolve a device name.

    Parameters
    ----------
    name : str or torch.device
        `auto` selects CUDA if it is available, else the CPU.

    Returns
    -------
    torch.device

    Raises
    ------
    UsageError
        If CUDA is requested and unavailable.
    """
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise UsageError(
            f"--device cuda was requested, but torch {torch.__version__} finds no GPU. "
            "Use --device cpu, or install a CUDA build of torch on a machine with a GPU."
        )
    return device


def compute_batch_size(values_per_item: int, device: torch.device | str) -> int:
    """Return the number of items that fit in the CPU cache or in free GPU memory.

    Parameters
    ----------
    values_per_item : int
        Number of float32 values that one item adds to the largest tensor.
    device : torch.device or str
        Device that processes the batch.

    Returns
    -------
    int
        The batch size, at least 1.
    """
    max_values = CPU_BATCH_VALUES
    if torch.device(device).type == "cuda":
        free_bytes, _ = torch.cuda.mem_get_info(device)
        max_values = int(GPU_MEMORY_FRACTION * free_bytes / BYTES_PER_VALUE)
    return max(1, max_values // max(1, values_per_item))
