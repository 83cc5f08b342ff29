#!/usr/bin/env python3
"""Replay RMM logs through real PyTorch on a GPU, to check the models in `device-buddy replay`.

    benches/torch_replay.py traces/*.gz [--expandable] [--limit BYTES]

It prints one JSON object a log, whose figures belong beside those under `models` in `replay --json`.
The time is that of a second, warm pass, and includes Python's own. For a snapshot or an untidy log,
first write a clean one with `device-buddy replay --log`.
"""
import argparse
import csv
import gzip
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# A line, a pointer, and for an allocation its size and stream.
Step = tuple[int, str, tuple[int, Any] | None]


def rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    opener = gzip.open if path.suffix == ".gz" else open
    with opener(path, "rt", newline="") as file:
        yield from enumerate(csv.DictReader(file), start=2)


def read(torch: Any, path: Path) -> list[Step]:
    default = torch.cuda.default_stream()
    streams = {"0": default, "0x0": default, "0x1": default}
    steps: list[Step] = []
    for line, row in rows(path):
        if row["Action"] == "free":
            steps.append((line, row["Pointer"], None))
        elif row["Action"] == "allocate" and int(row["Size"]) > 0:
            name = row.get("Stream", "0")
            if name not in streams:
                streams[name] = torch.cuda.Stream()
            steps.append((line, row["Pointer"], (int(row["Size"]), streams[name])))
    return steps


def replay(torch: Any, steps: list[Step]) -> int | None:
    """Returns the line at which memory ran out, if it did. Leaves nothing allocated."""
    live: dict[str, int] = {}
    try:
        for line, pointer, request in steps:
            if request is not None:
                try:
                    live[pointer] = torch.cuda.caching_allocator_alloc(request[0], stream=request[1])
                except torch.cuda.OutOfMemoryError:
                    return line
            elif pointer in live:
                torch.cuda.caching_allocator_delete(live.pop(pointer))
        return None
    finally:
        for address in live.values():
            torch.cuda.caching_allocator_delete(address)


def main() -> None:
    parser = argparse.ArgumentParser(description="Replay RMM logs through PyTorch on a GPU.")
    parser.add_argument("traces", type=Path, nargs="+")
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

    for trace in args.traces:
        steps = read(torch, trace)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        failed_at_line = replay(torch, steps)
        peak = torch.cuda.max_memory_reserved()
        start = time.perf_counter_ns()
        is_whole = replay(torch, steps) is None
        warm = (time.perf_counter_ns() - start) / max(len(steps), 1)
        result = {
            "trace": str(trace),
            "device": torch.cuda.get_device_name(),
            "torch": torch.__version__,
            "expandable": args.expandable,
            "peak_reserved_bytes": peak,
            "failed_at_line": failed_at_line,
            "warm_ns_per_operation": round(warm) if is_whole else None,
        }
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
