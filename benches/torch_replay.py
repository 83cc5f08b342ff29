#!/usr/bin/env python3
"""Replay an RMM log through real PyTorch on a GPU, to check the models in `device-buddy replay`.

    benches/torch_replay.py traces/llm_decode.csv.gz [--expandable] [--limit BYTES]

It prints one JSON object, whose figures belong beside those under `models` in `replay --json`.
For a snapshot or an untidy log, first write a clean one with `device-buddy replay --log`.
"""
import argparse
import csv
import gzip
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    opener = gzip.open if path.suffix == ".gz" else open
    with opener(path, "rt", newline="") as file:
        yield from enumerate(csv.DictReader(file), start=2)


def replay(torch: Any, path: Path) -> int | None:
    """Returns the line at which memory ran out, if it did."""
    default = torch.cuda.default_stream()
    streams = {"0": default, "0x0": default, "0x1": default}
    live: dict[str, int] = {}
    for line, row in rows(path):
        if row["Action"] == "free" and row["Pointer"] in live:
            torch.cuda.caching_allocator_delete(live.pop(row["Pointer"]))
        elif row["Action"] == "allocate" and int(row["Size"]) > 0:
            name = row.get("Stream", "0")
            if name not in streams:
                streams[name] = torch.cuda.Stream()
            try:
                live[row["Pointer"]] = torch.cuda.caching_allocator_alloc(
                    int(row["Size"]), stream=streams[name]
                )
            except torch.cuda.OutOfMemoryError:
                return line
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description="Replay an RMM log through PyTorch on a GPU.")
    parser.add_argument("trace", type=Path)
    parser.add_argument("--expandable", action="store_true", help="use expandable segments")
    parser.add_argument("--limit", type=int, metavar="BYTES", help="the most to reserve")
    args = parser.parse_args()

    # PyTorch reads these once, so they are set before it is imported.
    os.environ.pop("PYTORCH_ALLOC_CONF", None)
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"expandable_segments:{args.expandable}"
    try:
        import torch
    except ImportError:
        sys.exit("This script needs PyTorch and a GPU, and PyTorch is not installed.")
    if not torch.cuda.is_available():
        sys.exit("This script needs a GPU, and there is none.")
    if args.limit is not None:
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(min(args.limit / total, 1.0))

    failed_at_line = replay(torch, args.trace)
    result = {
        "trace": str(args.trace),
        "device": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "expandable": args.expandable,
        "peak_reserved_bytes": torch.cuda.max_memory_reserved(),
        "failed_at_line": failed_at_line,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
