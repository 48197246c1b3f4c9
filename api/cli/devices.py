"""`epigemm devices`."""

from collections.abc import Sequence

from epigemm.cli.flags import Flags
from epigemm.compiler import toolchain
from epigemm.runtime.devices import DRIVERS, open_device
from epigemm.runtime.devices.discovery import NoSuchDeviceError
from epigemm.spec.errors import UnavailableError

_MOST_GPUS = 64


def main(arguments: Sequence[str]) -> int:
    Flags("epigemm devices", "Lists the devices, and says why any kind is missing.").read(arguments)
    for driver in DRIVERS:
        reasons = set()
        for index in range(1 if driver == "cpu" else _MOST_GPUS):
            try:
                device = open_device(f"{driver}:{index}")
                print(f"{device.name:8}{device.target}, {device.product}")
            except UnavailableError as error:
                is_past_the_last = index and isinstance(error, NoSuchDeviceError)
                if is_past_the_last or str(error) in reasons:
                    break
                reasons.add(str(error))
                print(error)
    version = toolchain.version()
    print(f"compiler: {f'IREE {version}' if version else 'none; kernels must come from a library'}")
    return 0
