"""Verify a recipe on a card that has only 58 MiB to spare beyond the peak of its largest profile.

python tests/e2e/gpu/full_card.py [--arch N] [--kernels models] [OPTIONS OF VERIFY]

It prints the JSON of `verify`, and exits with its code.
"""

import argparse
import ctypes
import json
import subprocess
import sys
import threading
from pathlib import Path

from buildtool.recipe import loading
from buildtool.server import launch
from buildtool.server.client import GenerationRequest
from buildtool.state import store
from buildtool.targets import profiles

RECIPE = Path(__file__).with_name("full-card.yaml")
PROFILE = "full"
BUILDTOOL = (sys.executable, "-m", "buildtool", "--json")
MIB = 2**20
SPARE_MIB = 58
PROMPT_LENGTHS = (5, 30, 100, 1553, 8100)


class Card:
    """The first card, through the driver's own library."""

    def __init__(self):
        self._driver = ctypes.CDLL("libcuda.so.1")
        context = ctypes.c_void_p()
        self._call("cuInit", 0)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self._call("cuCtxSetCurrent", context)

    def _call(self, name, *arguments):
        code = getattr(self._driver, name)(*arguments)
        if code:
            raise RuntimeError(f"{name} returned {code}")

    def free_bytes(self):
        free = ctypes.c_size_t()
        total = ctypes.c_size_t()
        self._call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return free.value

    def fill_until(self, free_bytes):
        """Take plain device memory, as cudaMalloc does. It is freed when this process ends."""
        address = ctypes.c_uint64()
        self._call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(self.free_bytes() - free_bytes))


def serve_to_the_end_of_the_context(binary, has_served):
    (profile,) = profiles.prepare_profiles(loading.load_recipe(RECIPE).recipe, [PROFILE])
    args = [*profile.model_args(), *profile.args]
    with launch.start_server(binary, args, {}, None, store.create_log("full-card"), 300) as server:
        for length in PROMPT_LENGTHS:
            server.client.generate(GenerationRequest("prompt", tuple(range(300, 300 + length)), 32))
    has_served.set()


def measure_peak_bytes(card, binary):
    """Return the most VRAM that serving the profile takes. Only this thread has a context to ask the card in."""
    idle_free = card.free_bytes()
    least_free = idle_free
    has_served = threading.Event()
    serving = threading.Thread(target=serve_to_the_end_of_the_context, args=(binary, has_served))
    serving.start()
    while serving.is_alive():
        least_free = min(least_free, card.free_bytes())
        serving.join(0.005)
    if not has_served.is_set():
        sys.exit("The profile could not be served.")
    return idle_free - least_free


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", default="native")
    parser.add_argument("--kernels", default="all")
    args, verify_options = parser.parse_known_args()
    build_options = ["--arch", args.arch, "--kernels", args.kernels]
    built = json.loads(subprocess.check_output([*BUILDTOOL, "build", RECIPE, *build_options]))
    card = Card()
    peak = measure_peak_bytes(card, Path(built["builds"][0]["bin_dir"], "llama-server"))
    card.fill_until(peak + SPARE_MIB * MIB)
    print(f"The peak is {peak // MIB} MiB, and {card.free_bytes() // MIB} MiB are free.", file=sys.stderr)
    command = [*BUILDTOOL, "verify", RECIPE, "--reach", "any", "--no-blame", *build_options, *verify_options]
    return subprocess.run(command).returncode


if __name__ == "__main__":
    sys.exit(main())
