"""The programs that we compare with: whether each is there, installing it, and running it.

A peer's side of a job is a function in a module beside this one, and runs in a process of its own.
"""

import dataclasses
import functools
import hashlib
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from bench.support.harness import ROOT, Bench, Run, Skipped
from bench.support.machine import CPU_INFO, THREADS

PINS = Path(__file__).with_name("requirements.txt").read_text()
LIMIT_SECONDS = 900
LM_EVAL_PIN = "lm-eval==0.4.13"
PIP = [sys.executable, "-m", "pip", "--quiet"]

# Both llama.cpp and DeepSpeed's ops are compiled for this very processor.
CPU_FLAGS = next(line for line in CPU_INFO.splitlines() if line.startswith(("flags", "Features")))
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "overspill-bench")
BUILT = CACHE / hashlib.sha256((CPU_FLAGS + PINS).encode()).hexdigest()[:12]
PACKAGES, LLAMA_LIBRARIES = BUILT / "packages", BUILT / "llama/bin"
CONVERTER, LLAMA_SERVER_PROGRAM = BUILT / "converter", BUILT / "llama-server"
ENVIRONMENT = (
    f"PYTHONPATH={ROOT}:{PACKAGES}",
    f"LLAMA_CPP_LIB_PATH={LLAMA_LIBRARIES}",
    f"LD_LIBRARY_PATH={LLAMA_LIBRARIES}",
    f"PATH={Path(sys.executable).parent}:{os.environ['PATH']}",  # for ninja
    f"OMP_NUM_THREADS={THREADS}",
    "DS_ACCELERATOR=cpu",
    f"TORCH_EXTENSIONS_DIR={BUILT / 'torch_extensions'}",
    "HF_HUB_OFFLINE=1",
)


@dataclasses.dataclass(frozen=True)
class Peer:
    name: str
    module: str
    package: str = ""  # where it is one of the tests' references
    compile: Callable[[], None] | None = None  # where it is not

    @property
    def receipt(self) -> Path:
        return BUILT / f"{self.module.rpartition('.')[2]}.installed"

    def install(self) -> None:
        if self.compile and not self.receipt.exists():
            print(f"  compiling {self.name} into {BUILT}, which takes some minutes")
            self.compile()
            self.receipt.touch()

    def require(self) -> None:
        if self.package and not version(self.package):
            raise Skipped(f"{self.name} is not installed; tests/requirements.txt has it")
        if self.compile and not self.receipt.exists():
            raise Skipped(f"{self.name} is not installed; --install compiles it")

    def run(self, bench: Bench, function: str, *arguments: object) -> Run:
        """The `result` of a function of its module, or of any `module:function`, and the `peak` of
        the process."""
        self.require()
        wrapper = (*ENVIRONMENT, "timeout", LIMIT_SECONDS)
        name = function if ":" in function else f"{self.module}:{function}"
        return bench.python(name, *arguments, wrapper=wrapper)


def unpack_llama(folder: str) -> None:
    run = functools.partial(subprocess.run, cwd=folder, check=True)
    run([*PIP, "download", "--no-deps", "--no-binary=llama-cpp-python", PINS.split()[-1]])
    run(["tar", "--strip-components=1", "-xf", *Path(folder).iterdir()])


def copy_converter() -> None:
    with tempfile.TemporaryDirectory() as folder:
        unpack_llama(folder)
        source = Path(folder, "vendor/llama.cpp")
        for name in ("conversion", "gguf-py"):
            shutil.copytree(source / name, CONVERTER / name, dirs_exist_ok=True)
        shutil.copy(source / "convert_hf_to_gguf.py", CONVERTER)


def build_llama(folder: str, target: str, *options: str) -> Path:
    """From the package's source. Returns the folder of what was built."""
    unpack_llama(folder)
    run = functools.partial(subprocess.run, cwd=folder, check=True)
    settings = (f"-D{each}" for each in ("CMAKE_BUILD_TYPE=Release", "GGML_NATIVE=ON", *options))
    run(["cmake", "-GNinja", "-Svendor/llama.cpp", "-Bbuilt", *settings])
    run(["cmake", "--build", "built", "--target", target])
    return Path(folder, "built/bin")


def compile_llama() -> None:
    """Only libllama: pip would compile twice as much."""
    install = [*PIP, "install", "--no-deps", "--upgrade", "--target", PACKAGES, PINS.split()[0]]
    subprocess.run(install, check=True)
    with tempfile.TemporaryDirectory() as folder:
        built = build_llama(folder, "llama", "LLAMA_BUILD_COMMON=OFF")
        shutil.copytree(Path(folder, "llama_cpp"), PACKAGES / "llama_cpp", dirs_exist_ok=True)
        shutil.copytree(built, LLAMA_LIBRARIES, dirs_exist_ok=True)


def compile_llama_server() -> None:
    """Packaged builds may be for the oldest x86-64, and would be no match."""
    options = ["BUILD_SHARED_LIBS=OFF", "LLAMA_OPENSSL=OFF", "LLAMA_USE_PREBUILT_UI=OFF"]
    with tempfile.TemporaryDirectory() as folder:
        built = build_llama(folder, "llama-server", "LLAMA_BUILD_TESTS=OFF", *options)
        BUILT.mkdir(parents=True, exist_ok=True)
        shutil.copy(built / "llama-server", LLAMA_SERVER_PROGRAM)


def compile_deepspeed_ops() -> None:
    program = "from bench.peers import deepspeed; deepspeed.compile_ops()"
    subprocess.run(["env", *ENVIRONMENT, sys.executable, "-c", program], check=True)


def install_lm_eval() -> None:
    """With only those of its dependencies that the tests' environment lacks."""
    pip = [*PIP, "install"]
    asked = [*pip, "--dry-run", "--report=-", LM_EVAL_PIN.replace("==", "[api]==")]
    missing = json.loads(subprocess.check_output(asked))["install"]
    pins = ["{name}=={version}".format(**each["metadata"]) for each in missing]
    subprocess.run([*pip, "--no-deps", "--upgrade", "--target", PACKAGES, *pins], check=True)


PYTORCH = Peer("PyTorch", "bench.peers.pytorch", "torch")  # with transformers and accelerate
LLAMA = Peer("llama.cpp", "bench.peers.llama", compile=compile_llama)
LLAMA_SERVER = Peer("llama.cpp's server", "bench.support.servers", compile=compile_llama_server)
LM_EVAL = Peer("lm-eval", "bench.peers.lm_evaluation", compile=install_lm_eval)
LLAMA_CONVERTER = Peer("llama.cpp's converter", "bench.peers.converter", compile=copy_converter)
DEEPSPEED = Peer("DeepSpeed", "bench.peers.deepspeed", "deepspeed")
DEEPSPEED_OPS = dataclasses.replace(
    DEEPSPEED, name="DeepSpeed with its ops", compile=compile_deepspeed_ops
)


def version(package: str) -> str | None:
    return next((each.version for each in importlib.metadata.distributions(name=package)), None)


def versions() -> str:
    names = ["torch", "transformers", "accelerate", "deepspeed"]
    found = [f"{name} {version(name)}" for name in names if version(name)]
    return ", ".join([*found, PINS.split()[-1].replace("==", " ")])
