"""Compare the decode rates of llama-server binaries, in interleaved rounds.

python benchmarks/decode_rate.py --model GGUF BINARY BINARY ...
"""

import argparse
import statistics
from contextlib import ExitStack
from pathlib import Path

from buildtool import store
from buildtool.server import launch


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("binaries", nargs="+", type=Path)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    flags = ["-m", str(args.model.resolve()), "-c", "4096", "-ngl", "99", "-fa", "on", "-np", "1"]
    request = {
        "prompt": "Once",
        "n_predict": args.tokens,
        "temperature": 0,
        "ignore_eos": True,
        "cache_prompt": False,
    }
    with ExitStack() as stack:
        starting = (
            launch.serve(b.resolve(), flags, {}, None, store.new_log("decode"), 900) for b in args.binaries
        )
        servers = [stack.enter_context(server) for server in starting]
        rounds = [
            [
                server.client.call("/completion", request)["timings"]["predicted_per_second"]
                for server in servers
            ]
            for _ in range(args.rounds + 1)
        ]
    for binary, rates in zip(args.binaries, zip(*rounds[1:], strict=True), strict=True):  # the first warms up
        print(f"{statistics.median(rates):.0f} tok/s ({min(rates):.0f} to {max(rates):.0f})  {binary}")


if __name__ == "__main__":
    main()
