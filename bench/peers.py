"""Installing the peers, and calling a function of a peer_NAME.py in a process of its own."""

import functools
import hashlib
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import CPU_INFO, THREADS

HERE = Path(__file__).resolve().parent
PINS = HERE / "requirements.txt"
LIMIT_SECONDS = 900

# Both llama.cpp and DeepSpeed's ops are compiled for this very processor.
CPU_FLAGS = next(line for line in CPU_INFO.splitlines() if line.startswith(("flags", "Features")))
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "overspill-bench")
BUILT = CACHE / hashlib.sha256((CPU_FLAGS + PINS.read_text()).encode()).hexdigest()[:12]
PACKAGES, LLAMA = BUILT / "packages", BUILT / "llama"
ENVIRONMENT = {
    "PYTHONPATH": PACKAGES,
    "LLAMA_CPP_LIB_PATH": LLAMA / "bin",
    "LD_LIBRARY_PATH": LLAMA / "bin",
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


def install_llama():
    """From the package's source, but only libllama: pip would compile twice as much."""
    helper, package = PINS.read_text().split()
    pip = [sys.executable, "-m", "pip", "--quiet"]
    with tempfile.TemporaryDirectory() as folder:
        run = functools.partial(subprocess.run, cwd=folder, check=True)
        run([*pip, "install", "--no-deps", "--upgrade", "--target", PACKAGES, helper])
        run([*pip, "download", "--no-deps", "--no-binary=llama-cpp-python", package])
        run(["tar", "--strip-components=1", "-xf", *Path(folder).iterdir()])
        shutil.copytree(Path(folder, "llama_cpp"), PACKAGES / "llama_cpp", dirs_exist_ok=True)
        options = ["CMAKE_BUILD_TYPE=Release", "GGML_NATIVE=ON", "LLAMA_BUILD_COMMON=OFF"]
        run(["cmake", "-GNinja", "-Svendor/llama.cpp", "-Bbuilt", *(f"-D{x}" for x in options)])
        run(["cmake", "--build", "built", "--target", "llama"])
        shutil.copytree(Path(folder, "built/bin"), LLAMA / "bin", dirs_exist_ok=True)


def install(peer):
    """The others are among the tests' references."""
    done = BUILT / f"{peer}.installed"
    if peer == "torch" or done.exists():
        return
    print(f"Compiling {peer} into {BUILT}, which takes some minutes", flush=True)
    if peer == "llama":
        install_llama()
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
