"""`embserve info`, which describes the installation and the machine."""

import embserve
from embserve import _native, machine


def info() -> None:
    """Print what this installation can use of this machine."""
    import torch

    from embserve.tables import cuda

    reasons = [cuda.why_unusable(index) for index in range(max(1, torch.cuda.device_count()))]
    if all(reasons):
        gpu = f"none usable: {reasons[0]}"
    else:
        gpu = ", ".join(why or torch.cuda.get_device_name(i) for i, why in enumerate(reasons))
    facts = {
        "embserve": embserve.__version__,
        "torch": torch.__version__,
        "instruction set": f"{_native.isa()} (of {', '.join(_native.supported_isas())})",
        "threads": machine.usable_cpus(),
        "huge pages": machine.huge_pages(),
        "CUDA": "built" if cuda.is_built() else "not built",
        "GPU": gpu,
    }
    for name, value in facts.items():
        print(f"{name + ':':<17}{value}")
