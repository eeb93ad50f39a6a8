"""The project's tasks. `nox --list` shows them; what follows `--` goes to the tool that one runs.

Most sessions share the environment in `.nox/project`, which is installed again only when
`pyproject.toml` changes.
"""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import nox

nox.options.sessions = ["lint", "typecheck", "test"]

ROOT = Path(__file__).resolve().parent
PYPROJECT = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
TORCH = "torch==2.13.0"
LATER_TORCH = ("torch==2.14.1", "torchvision==0.29.1")
#: By version of Python, the PyTorch that it is tested with.
PAIRS = {"3.11": TORCH, "3.12": LATER_TORCH[0], "3.13": "torch==2.15.0", "3.14": "torch==2.16.0"}
#: The tests that a new release of Python or PyTorch is likeliest to break.
SLICE = """tests/test_versions.py tests/test_docs.py::test_the_examples_run[README.md]
tests/capture/test_patches.py tests/capture/test_sources.py tests/capture/test_effects.py
tests/capture/test_semantics.py tests/capture/test_loops.py tests/capture/test_any_size.py
tests/adapters/test_torchscript.py""".split()
LIBRARIES = """diffusers==0.43.0 einops==0.8.2 kornia==0.9.2 monai==1.6.2 timm==1.0.32
segmentation-models-pytorch==0.6.0 torch-geometric==2.8.1 ultralytics==8.4.190""".split()
#: Installed without their dependencies, one of which reports usage over the network.
CONSUMERS = {
    "ort-1.17": "numpy<2 onnxruntime==1.17.3",
    "ort-1.23": "numpy onnxruntime==1.23.2",
    "ort-openvino": "numpy onnxruntime-openvino==1.24.1",
    "openvino": "numpy packaging openvino==2026.5.1",
    "tract": "numpy tract==0.23.9",
    "opencv": "numpy opencv-python-headless==5.1.0.95",
}
TOOLS = ("quant_pre_process", "tensorrt-rules")
CPU_WHEELS = "https://download.pytorch.org/whl/cpu"
SUITE = "tests/consistency/test_overloads.py"
IN_PARALLEL = ["--numprocesses=auto", "--dist=worksteal"]


def run(session: nox.Session, *command: str | Path, env: dict[str, str] | None = None) -> None:
    """Commands inherit the caller's variables, such as HF_HUB_* and pip's."""
    cached = {"PYTHONDONTWRITEBYTECODE": ""}  # or PyTorch would be compiled at every start
    session.run(*map(str, command), env={**cached, **(env or {})}, external=True)


def pip(session: nox.Session, python: Path | str, *arguments: str) -> None:
    # Most of PyTorch is never imported, so compiling it beforehand is time lost.
    run(session, python, "-m", "pip", "install", "--quiet", "--no-compile", *arguments)


def uv(session: nox.Session, python: Path | str, *arguments: str) -> None:
    """As `pip`, but much faster where PyTorch comes with CUDA."""
    run(session, python, "-m", "uv", "pip", "install", "--quiet", "--python", python, *arguments)


def install_torch(
    session: nox.Session, python: Path | str, *pins: str, install: Callable[..., None] = pip
) -> None:
    """On Linux the usual wheels bring gigabytes of CUDA, so look for CPU builds first."""
    if sys.platform == "linux":
        patience = ["--retries=1", "--timeout=15"] if install is pip else []
        for place in ([], ["--index-url", CPU_WHEELS, *patience]):
            try:
                install(session, python, "--no-deps", *(f"{pin}+cpu" for pin in pins), *place)
                break
            except nox.command.CommandFailed:
                continue
        else:
            session.warn(f"No CPU build of {pins[0]} can be had: installing the usual one.")
    install(session, python, *pins)  # after a CPU build, only what that depends on


def prepared(name: str, recipe: str, install: Callable[[Path], None]) -> Path:
    """The folder `.nox/<name>`, filled by `install` unless this recipe has been completed there."""
    folder = ROOT / ".nox" / name
    stamp = folder / f"ready-{hashlib.sha256(f'{ROOT} {recipe}'.encode()).hexdigest()[:16]}"
    if not stamp.exists():
        folder.mkdir(parents=True, exist_ok=True)
        for earlier in folder.glob("ready-*"):
            earlier.unlink()
        install(folder)
        stamp.touch()
    return folder


def python_in(folder: Path) -> Path:
    return folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def new_python(session: nox.Session, folder: Path, base: Path | str = sys.executable) -> Path:
    if not python_in(folder).exists():
        run(session, base, "-m", "venv", folder)
    return python_in(folder)


def from_conda_forge(session: nox.Session, name: str, *packages: str) -> Path:
    """The folder of an environment that has the packages."""
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if conda is None:
        session.error(f"This session needs micromamba, mamba or conda on the PATH, for {name}.")

    def install(folder: Path) -> None:
        options = ("--yes", "--override-channels", "--channel", "conda-forge")
        run(session, conda, "create", *options, "--prefix", folder / "env", *packages)

    return prepared(name, "env " + " ".join(packages), install) / "env"


def interpreter(session: nox.Session, version: str) -> Path | str:
    """That version of Python: this one, one on the PATH, or else conda-forge's."""
    if sys.version.startswith(f"{version}."):
        return sys.executable
    found = shutil.which(f"python{version}")
    if found and subprocess.run([found, "-V"], capture_output=True).returncode == 0:  # no idle shim
        return found
    folder = from_conda_forge(session, f"python-{version}", f"python={version}")
    return folder / ("python.exe" if os.name == "nt" else "bin/python")


def project(session: nox.Session) -> Path:
    """The Python of the shared environment."""

    def install(folder: Path) -> None:
        python = new_python(session, folder)
        install_torch(session, python, TORCH)
        pip(session, python, "--editable", ".[test,lint]")

    return python_in(prepared("project", TORCH + PYPROJECT, install))


def pytest(session: nox.Session, python: Path | str, *arguments: str, **env: str) -> None:
    # The tensors are tiny, and each core has a worker of its own.
    run(session, python, "-m", "pytest", *arguments, env={"OMP_NUM_THREADS": "1", **env})


@nox.session(python=False)
def test(session: nox.Session) -> None:
    """Run all tests in parallel, or in one process those that the arguments choose: -- -k glu"""
    pytest(session, project(session), *(session.posargs or ["--quiet", *IN_PARALLEL]))


@nox.session(python=False)
def test_full(session: nox.Session) -> None:
    """Run the consistency suite's whole matrix, or one machine's share of it: -- --shard 2/8"""
    pytest(session, project(session), SUITE, "--full", "--quiet", *IN_PARALLEL, *session.posargs)


@nox.session(python=False)
def untraceable(session: nox.Session) -> None:
    """Run the consistency suite, and rewrite its list of untraceable calls: -- --last-failed"""
    arguments = ["--update-untraceable", "--quiet", *IN_PARALLEL, *session.posargs]
    pytest(session, project(session), SUITE, *arguments)


@nox.session(python=False)
def lint(session: nox.Session) -> None:
    """Check style, formatting and the direction of imports."""
    python = project(session)
    run(session, python, "-m", "ruff", "check", ".")
    run(session, python, "-m", "ruff", "format", "--check", ".")
    run(session, python.with_name("lint-imports"))


@nox.session(python=False)
def typecheck(session: nox.Session) -> None:
    """Check the package's types."""
    run(session, project(session), "-m", "mypy", *(session.posargs or ["onnxscript_ops"]))


@nox.session(python=False)
def docs(session: nox.Session) -> None:
    """Write docs/operators.md and docs/api.md again, from the code."""
    run(session, project(session), "-m", "scripts.operator_table")
    run(session, project(session), "-m", "scripts.api_reference")


@nox.session(python=False)
def demo(session: nox.Session) -> None:
    """Export a pretrained model, and print its error against PyTorch."""
    run(session, project(session), "examples/minilm.py", *session.posargs)


@nox.session(python=False)
def bench(session: nox.Session) -> None:
    """Time our graphs and our exporter against the stock ones."""
    run(session, project(session), "-m", "benchmarks", *session.posargs)


@nox.session(reuse_venv=True)
def plot(session: nox.Session) -> None:
    """Draw docs/benchmarks.svg again, after a change to the tables on that page."""
    session.install("matplotlib")
    session.run("python", "scripts/plot_benchmarks.py")


@nox.session(python=False)
def sweep(session: nox.Session) -> None:
    """Export all of transformers with us and with both stock exporters: -- --share 0/20"""
    arguments = ["-m", "benchmarks.sweep", *session.posargs]
    run(session, project(session), *arguments, env={"HF_HUB_OFFLINE": "1"})


@nox.session(reuse_venv=True)
def corpus(session: nox.Session) -> None:
    """Export public projects' modules with us and both stock exporters: -- FOLDER --share 0/20"""
    python = session.virtualenv.bin + os.sep + "python"
    install_torch(session, python, *LATER_TORCH)
    pip(session, python, "expecttest", "matplotlib", "pandas", "scipy", "--editable", ".")
    run(session, python, "-m", "benchmarks.corpus", *session.posargs)


@nox.session(python=False)
def generation_sweep(session: nox.Session) -> None:
    """Export many language models for generation, and compare each with model.generate."""
    run(session, project(session), "-m", "benchmarks.generation_sweep", *session.posargs)
    if not session.posargs:
        older = str(python_in(runtime_package(session, "onnxruntime==1.30.*")))
        tests = "tests/generation/in_the_runtime.py"
        pytest(session, project(session), tests, "--quiet", ONNXSCRIPT_OPS_ORT_1_30=older)


@nox.session(python=False)
def portability(session: nox.Session) -> None:
    """Give our graphs and stock's to other runtimes and tools: -- openvino tract --only=lenet"""
    named = [x for x in session.posargs if not x.startswith("-")] or [*CONSUMERS, *TOOLS]

    def consumer(kind: str) -> str:
        def install(folder: Path) -> None:
            pip(session, new_python(session, folder), "--no-deps", *CONSUMERS[kind].split())

        if kind not in CONSUMERS:
            return kind
        return f"{kind}={python_in(prepared(f'consumer-{kind}', CONSUMERS[kind], install))}"

    options = (x for x in session.posargs if x.startswith("-"))
    run(session, project(session), "-m", "benchmarks.portability", *map(consumer, named), *options)


@nox.session(python=False)
def census(session: nox.Session) -> None:
    """Count the OpInfo operators that each exporter gets right: -- float32 --stride 10"""
    run(session, project(session), "-m", "benchmarks.census", *session.posargs)


def runtime_package(session: nox.Session, *requirements: str) -> Path:
    """An environment with one runtime, since builds of ONNX Runtime cannot share one."""

    def install(folder: Path) -> None:
        pip(session, new_python(session, folder), *requirements)

    return prepared(session.name, " ".join(requirements), install)


def on_runtime(session: nox.Session, runtime: str, target: str, **env: str) -> None:
    """The default suite on another runtime, or a share of it: -- --shard 1/8"""
    (variable,) = env  # it tells the tests that are about this runtime where to find it
    tests = sorted((ROOT / "tests").rglob("test_*.py"))
    files = [SUITE, *(str(file) for file in tests if variable in file.read_text("utf-8"))]
    options = [f"--runtime={runtime}", f"--target={target}", "--print-rows", "--quiet"]
    pytest(session, project(session), *files, *options, *IN_PARALLEL, *session.posargs, **env)


@nox.session(python=False)
def ort_1_20(session: nox.Session) -> None:
    """Run the consistency suite on ONNX Runtime 1.20.1."""
    place = str(runtime_package(session, "onnxruntime==1.20.1"))
    runtime = f"onnxruntime@{place}"
    on_runtime(session, runtime, "onnxruntime-1.20", ONNXSCRIPT_OPS_ORT_1_20=place)


@nox.session(python=False)
def openvino(session: nox.Session) -> None:
    """Run the consistency suite on ONNX Runtime's OpenVINO provider."""
    place = str(runtime_package(session, "onnxruntime-openvino==1.24.1"))
    runtime = f"onnxruntime:OpenVINO@{place}"
    on_runtime(session, runtime, "openvino", ONNXSCRIPT_OPS_OPENVINO=place)


@nox.session(python=False)
def openvino_native(session: nox.Session) -> None:
    """Run the consistency suite on OpenVINO itself."""
    # Its one other dependency reports usage over the network.
    place = str(runtime_package(session, "--no-deps", "numpy", "packaging", "openvino==2026.5.1"))
    on_runtime(session, f"openvino@{place}", "openvino", ONNXSCRIPT_OPS_NATIVE_OPENVINO=place)


@nox.session(python=False)
def web(session: nox.Session) -> None:
    """Run the consistency suite on onnxruntime-web, under Node."""
    package, npm = "onnxruntime-web@1.31.1", shutil.which("npm")
    if npm is None:
        session.error("This session needs Node.js, and there is no npm on the PATH.")

    def install(folder: Path) -> None:
        run(session, npm, "install", "--prefix", folder, "--no-audit", "--no-fund", package)

    place = str(prepared(session.name, package, install))
    on_runtime(session, f"web@{place}", "onnxruntime", ONNXSCRIPT_OPS_WEB=place)


@nox.session(python=False)
def webgpu(session: nox.Session) -> None:
    """Run the consistency suite on ONNX Runtime's WebGPU provider, with a software driver."""
    if sys.platform != "linux":
        session.error("This session needs Linux.")
    # Debian's build of this driver fails, and SwiftShader has no float16.
    mesa = from_conda_forge(session, "vulkan", "mesa-lavapipe=26.2", "libvulkan-loader")
    place = runtime_package(session, "onnxruntime==1.32.0", "onnxruntime-ep-webgpu==0.5.0")
    runtime = f"onnxruntime:WebGPU,driver={mesa}@{place}"
    on_runtime(session, runtime, "webgpu", ONNXSCRIPT_OPS_WEBGPU=runtime)


@nox.session(python=False)
def pretrained(session: nox.Session) -> None:
    """Export many kinds of checkpoint, and run them in Transformers.js, fastembed and Chromium."""
    package, npm = "@huggingface/transformers@4.3.2", shutil.which("npm")
    if npm is None:
        session.error("This session needs Node.js, and there is no npm on the PATH.")

    def install(folder: Path) -> None:
        options = ["--ignore-scripts", "--no-audit", "--no-fund"]  # the script only fetches CUDA
        run(session, npm, "install", "--prefix", folder, *options, package)

    places = {
        "ONNXSCRIPT_OPS_TRANSFORMERS_JS": str(prepared("transformers-js", package, install)),
        "ONNXSCRIPT_OPS_FASTEMBED": str(python_in(runtime_package(session, "fastembed==0.10.0"))),
    }
    files = ["tests/pretrained/kinds.py", "tests/pretrained/consumers.py", "tests/examples.py"]
    pytest(session, project(session), *files, "--quiet", *session.posargs, **places)


@nox.session(reuse_venv=True)
def vision(session: nox.Session) -> None:
    """Test torchvision's operators: nms, roi_align, roi_pool and deform_conv2d."""
    python = session.virtualenv.bin + os.sep + "python"
    install_torch(session, python, *LATER_TORCH)
    pip(session, python, "--editable", ".[test]")
    run(session, python, "-c", "import torchvision.ops")  # or else the tests would only be skipped
    pytest(session, python, "tests/ops/test_vision.py", "--quiet", *session.posargs)


@nox.session(reuse_venv=True)
def libraries(session: nox.Session) -> None:
    """Export other libraries' models with us and with both stock exporters: -- --only timm"""
    python = session.virtualenv.bin + os.sep + "python"
    install_torch(session, python, *LATER_TORCH)
    pip(session, python, *LIBRARIES, "--editable", ".[models]")
    run(session, python, "-m", "benchmarks.libraries", *session.posargs)


@nox.session(reuse_venv=True)
def patched(session: nox.Session) -> None:
    """Test `patched()` with libraries that call torch.onnx.export themselves."""
    python = session.virtualenv.bin + os.sep + "python"
    install_torch(session, python, *LATER_TORCH)
    pip(session, python, "lightning==2.6.6", "ultralytics==8.4.190", "--editable", ".[test]")
    pytest(session, python, "tests/adapters/other_libraries.py", "--quiet", *session.posargs)


def on_pair(session: nox.Session, version: str, *requirements: str) -> None:
    """The tests on one Python and its PyTorch. With `--slice`, those of `SLICE` alone."""
    torch = PAIRS[version]

    def install(folder: Path) -> None:
        python = new_python(session, folder, interpreter(session, version))
        installer = pip if torch == TORCH else uv
        if installer is uv:
            pip(session, python, "uv")
        install_torch(session, python, torch, install=installer)
        installer(session, python, *requirements, "--editable", ".[test]")

    python = python_in(prepared(f"pair-{version}", torch + PYPROJECT, install))
    arguments = [x for x in session.posargs if x != "--slice"] or ["--quiet", *IN_PARALLEL]
    pytest(session, python, *(SLICE if "--slice" in session.posargs else []), *arguments)


@nox.session(python=False)
def oldest(session: nox.Session) -> None:
    """Run the tests with the oldest Python, PyTorch and ONNX packages that are declared."""
    floors = re.findall(r'^ +"(onnx[\w-]*)>=([\d.]+)[^;"]*(;[^"]*)?"', PYPROJECT, re.MULTILINE)
    on_pair(session, min(PAIRS), *(f"{name}=={floor}{marker}" for name, floor, marker in floors))


@nox.session(python=False)
def newest(session: nox.Session) -> None:
    """Run the tests with the newest of each, or only those likeliest to break: -- --slice"""
    on_pair(session, max(PAIRS))


@nox.session(python=False)
@nox.parametrize("version", [nox.param(version, id=version) for version in list(PAIRS)[1:-1]])
def between(session: nox.Session, version: str) -> None:
    """Run the tests with a Python and a PyTorch between the oldest and the newest: -- --slice"""
    on_pair(session, version)
