"""Compiling the allocator against the user's PyTorch, whose C++ interface changes with each release."""

import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch

PACKAGE = Path(__file__).parent
SOURCES = PACKAGE / "csrc"
TORCH = Path(torch.__file__).parent
OLDEST_TORCH = "2.11"


def _folders(package: str) -> list[Path]:
    spec = importlib.util.find_spec(package)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or []]


def cuda_includes() -> list[Path]:
    """NVIDIA's wheels have the runtime's headers. Triton or a toolkit has those that they include."""
    wheels = [it / part / "include" for it in _folders("nvidia") for part in ("cu13", "cuda_runtime")]
    triton = [it / "backends/nvidia/include" for it in _folders("triton")]
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")
    found = [it for it in (*wheels, *triton, toolkit) if it.is_dir()]
    for header in ("cuda_runtime_api.h", "crt/host_config.h"):
        if not any((it / header).exists() for it in found):
            raise RuntimeError(
                f"device-buddy cannot find CUDA's header {header}. "
                "Set CUDA_HOME to a CUDA toolkit, or run `pip install nvidia-cuda-crt`."
            )
    return found


def _arguments() -> list[str]:
    has_cuda = torch.version.cuda is not None
    includes = [TORCH / "include", *(cuda_includes() if has_cuda else [])]
    return [
        *("-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-fno-semantic-interposition"),
        "-fno-plt",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *([] if has_cuda else ["-DDB_TORCH_WITHOUT_CUDA"]),
        *(f"-isystem{folder}" for folder in includes),
        *(f"-I{PACKAGE}", str(SOURCES / "allocator.cpp")),
        *(f"-L{PACKAGE}", "-ldevice_buddy_c", "-Xlinker", f"-rpath={PACKAGE}"),
        *(f"-L{TORCH / 'lib'}", "-lc10", *(["-lc10_cuda"] if has_cuda else [])),
    ]


def compiled() -> Path:
    """The allocator's library for this PyTorch. It is compiled at the first call, and then cached."""
    if torch.__version__ < OLDEST_TORCH:
        raise RuntimeError(f"device-buddy needs PyTorch {OLDEST_TORCH}, not {torch.__version__}.")
    arguments = _arguments()
    key = hashlib.sha256(repr((torch.__version__, torch.version.git_version, arguments)).encode())
    for source in sorted([*SOURCES.iterdir(), *PACKAGE.glob("*.h")]):
        key.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "device-buddy")
    library = cache / f"torch-{torch.__version__}-{key.hexdigest()[:16]}.so"
    if library.exists():
        return library

    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(compiler[0]) is None:
        raise RuntimeError(
            f"device-buddy compiles its allocator for your PyTorch once, and finds no {compiler[0]}. "
            "Install a C++20 compiler, as with `apt install g++`, or name one in CXX."
        )
    cache.mkdir(parents=True, exist_ok=True)
    # Several processes may get here at once, and each must find a whole file or none.
    with tempfile.TemporaryDirectory(dir=cache) as folder:
        made = Path(folder, library.name)
        command = [*compiler, *arguments, "-o", str(made)]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            raise RuntimeError(
                f"device-buddy could not compile its allocator for PyTorch {torch.__version__}. "
                f"It needs a C++20 compiler, which CXX can name.\n{result.stderr}"
            )
        made.replace(library)
    return library
