import embserve
from embserve import _native, machine


def info() -> None:
    """Print what this installation can use of this machine."""
    import torch

    from embserve.tables import cuda

    if reason := cuda.why_unusable():
        gpu = f"none usable: {reason}"
    else:
        gpu = ", ".join(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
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
