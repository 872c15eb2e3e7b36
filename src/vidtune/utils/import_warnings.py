"""Hides the warnings that some libraries log as they are imported, which have no bearing on a job."""

import logging

_NOISY_LOGGERS = (
    # Importing torchao, which diffusers does if it is installed, makes these warn about kernels for other GPUs.
    *("torchao", "torch.utils._pytree", "diffusers.quantizers.torchao.torchao_quantizer"),
    # On some CPUs, importing bitsandbytes asks the hub for a kernel that training does not use. Offline, these warn.
    *("bitsandbytes.backends.cpu.ops", "kernels._internals.hf_hub"),
)


def quiet_import_warnings() -> None:
    """Let only errors through from these loggers. Call it before torch is imported."""
    for name in _NOISY_LOGGERS:
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)
