"""The same kernel tests on the paths that this process does not take by itself."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

HERE = Path(__file__).parent
SUITES = sorted(HERE.glob("test_*_kernel.py")) + [HERE / "test_norm_kernels.py"]
FUSED_ADAM = HERE.parent / "optim" / "test_fused_adam.py"


def run_tests(*args, **env):
    # Triton reads its switches when it is imported, so each path needs a process of its own.
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *map(str, args)]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
    return done.stdout


def test_triton_kernels_in_the_interpreter():
    run_tests(*SUITES, "-m", "not gpu", "-W", "ignore::RuntimeWarning", TRITON_INTERPRET="1")


@pytest.mark.gpu
def test_a_gpu_without_a_compiler_uses_aten_and_says_so_once(tmp_path):
    broken = {"CC": str(tmp_path / "no-compiler"), "TRITON_CACHE_DIR": str(tmp_path)}
    output = run_tests(*SUITES, FUSED_ADAM, "-m", "gpu", "-o", "log_cli=true", **broken)
    assert output.count("Triton cannot compile") == 1
