"""Installing the peers, and calling a function of a peer_NAME.py in a process of its own."""

import hashlib
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from harness import CPU_INFO, THREADS

HERE = Path(__file__).resolve().parent
PINS = HERE / "requirements.txt"
LIMIT_SECONDS = 900

# Both llama.cpp and DeepSpeed's ops are compiled for this very processor.
CPU_FLAGS = next(line for line in CPU_INFO.splitlines() if line.startswith(("flags", "Features")))
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "overspill-bench")
BUILT = CACHE / hashlib.sha256((CPU_FLAGS + PINS.read_text()).encode()).hexdigest()[:12]
PACKAGES = BUILT / "packages"
ENVIRONMENT = {
    "PYTHONPATH": PACKAGES,
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",  # for ninja
    "OMP_NUM_THREADS": THREADS,
    "DS_ACCELERATOR": "cpu",
    "TORCH_EXTENSIONS_DIR": BUILT / "torch_extensions",
    "HF_HUB_OFFLINE": 1,
}


def command(peer, function, *arguments):
    settings = [f"{name}={value}" for name, value in ENVIRONMENT.items()]
    call = json.dumps([function, *arguments], default=str)
    return ["env", *settings, sys.executable, HERE / f"peer_{peer}.py", call]


def serve(functions):
    """The other end of `command`. The result is the last line of the output."""
    function, *arguments = json.loads(sys.argv[1])
    print("\n" + json.dumps(functions[function](*arguments)), flush=True)
    os._exit(0)  # exit handlers would print after it


def install(peer):
    """The others are among the tests' references."""
    done = BUILT / f"{peer}.installed"
    if peer == "torch" or done.exists():
        return
    print(f"Compiling {peer} into {BUILT}, which takes some minutes", flush=True)
    if peer == "llama":
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-cache-dir"]
        where = ["--no-binary=llama-cpp-python", "--upgrade", "--target", PACKAGES, "-r", PINS]
        options = "-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF -DLLAMA_BUILD_COMMON=OFF"
        subprocess.run([*pip, *where], env=os.environ | {"CMAKE_ARGS": options}, check=True)
    else:
        subprocess.run(command(peer, "compile_ops"), check=True)
    done.touch()


def run(bench, peer, function, *arguments):
    """The function's `result` and the `peak` of its process. A peer that fails gives None, so that
    the rest of a long run goes on."""
    install(peer)
    try:
        done = bench.measure("timeout", LIMIT_SECONDS, *command(peer, function, *arguments))
    except SystemExit as failure:
        print(f"{peer} failed: {str(failure)[-3000:]}", flush=True)
        return None
    finally:
        shutil.rmtree(scratch(bench))
    return done | {"result": json.loads(done["stdout"].splitlines()[-1])}


def scratch(bench):
    """A folder for a peer's next run."""
    folder = bench.folder / "peer"
    folder.mkdir(exist_ok=True)
    return folder


def versions():
    names = ["torch", "transformers", "accelerate", "deepspeed"]
    found = [f"{name} {importlib.metadata.version(name)}" for name in names]
    return [*found, PINS.read_text().split()[-1].replace("==", " ")]
