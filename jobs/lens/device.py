"""Where a lens is computed."""

from tailrace.engine.parallel.devices import check_device_name, pick_device
from tailrace.engine.settings import Device
from tailrace.jobs.core.worker_settings import WorkerSettings


def layer_device(device: Device | None, workers: WorkerSettings) -> str:
    """The name of the device for each layer's work, which may be on another thread or machine.

    A Ray task reserves no GPU, so it takes one only if asked to.
    """
    if workers.on_ray:
        check_device_name(device)
        return str(device or "cpu")
    return str(pick_device(device))  # here, since each thread has its own current GPU
