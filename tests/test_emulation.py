"""`--emulate-gpus`, `--compat` and `lockstep exec`, through the real command."""

import os
import subprocess
import sys
import textwrap

import emulated_program
import pytest

from lockstep import LockstepError
from lockstep.launch import options, switches
from lockstep.launch.execute import execute

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def lockstep(*arguments, cwd=None, **variables):
    command = [sys.executable, "-m", "lockstep", *map(str, arguments)]
    environment = os.environ | variables
    return subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300
    )


def run_python(folder, code, *switched_on, **variables):
    (folder / "program.py").write_text(textwrap.dedent(code))
    command = ["exec", *switched_on, "--", sys.executable, "program.py"]
    result = lockstep(*command, cwd=folder, **variables)
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture(scope="module", params=["cpu", pytest.param("shared", marks=pytest.mark.gpu)])
def program(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("verdicts")
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    result = lockstep(
        *("run", "-n", "gpu", "--emulate-gpus", 2, emulated_program.__file__, folder),
        CUDA_VISIBLE_DEVICES="" if request.param == "cpu" else first_gpu,
    )
    return request.param, folder, result


@pytest.mark.slow
@pytest.mark.parametrize("name", emulated_program.CASES)
def test_a_script_for_two_gpus(program, name):
    _, folder, result = program
    for rank in range(2):
        file = folder / f"{name}.{rank}"
        assert file.exists(), result.stderr
        assert file.read_text() == "passed", file.read_text()


def test_one_notice_says_what_is_emulated(program):
    kind, _, result = program
    assert result.returncode == 0, result.stderr
    (line,) = [line for line in result.stderr.splitlines() if "lockstep: emulating" in line]
    assert ("on the CPU" if kind == "cpu" else "on 1 real GPU") in line and "Timings" in line


def test_spawned_children_inherit_both_switches(tmp_path):
    code = """
        import multiprocessing

        def child():
            import lockstep._torch  # A module of the wrapper's own is the first to import torch.
            import torch
            from torch.nn.parallel import DistributedDataParallel, distributed

            assert DistributedDataParallel is lockstep.DDP
            assert distributed.DistributedDataParallel is lockstep.DDP.__bases__[-1]
            import apex

            assert apex.parallel.LARC.LARC and apex.parallel.optimized_sync_batchnorm.SyncBatchNorm
            print(torch.cuda.device_count(), torch.ones(1).cuda(2).item())
            torch.cuda.CUDAGraph()

        if __name__ == "__main__":
            multiprocessing.get_context("spawn").Process(target=child).start()
    """
    result = run_python(tmp_path, code, "--compat", "--emulate-gpus", 3, **NO_GPU)
    assert result.stdout == "3 1.0\n", result.stderr
    assert "CUDA graphs cannot be emulated" in result.stderr


def test_another_sitecustomize_still_runs_and_torch_is_not_imported(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("mine = True")
    code = """
        import sys, sitecustomize, nanotron
        print(sitecustomize.mine, nanotron.__name__, "torch" in sys.modules)
    """
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    result = run_python(tmp_path, code, "--compat", PYTHONPATH=path)
    assert result.stdout == "True lockstep.compat.nanotron False\n"


def test_nothing_changes_until_install_is_called(tmp_path):
    code = """
        import importlib.util, subprocess, sys
        import lockstep

        lockstep.compat.nanotron
        assert importlib.util.find_spec("nanotron") is None
        lockstep.compat.install()
        lockstep.compat.install()
        assert importlib.util.find_spec("nanotron.utils") is not None
        assert importlib.util.find_spec("nanotron.trainer") is None
        subprocess.run([sys.executable, "-c", "import nanotron"], check=True)
        import nanotron

        assert nanotron is lockstep.compat.nanotron
        for statement in ("import nanotron.trainer", "from nanotron import trainer"):
            try:
                exec(statement)
            except ImportError as error:
                print(error)
    """
    assert run_python(tmp_path, code).stdout.count("does not provide nanotron.trainer") == 2


def test_install_refuses_to_mix_with_the_original(tmp_path):
    (tmp_path / "apex.py").write_text("")
    code = "import apex, lockstep; lockstep.compat.install()"
    result = lockstep("exec", sys.executable, "-c", code, cwd=tmp_path)
    assert result.returncode == 1 and "another apex is imported already" in result.stderr


def test_exec_passes_arguments_and_status_through():
    code = "import sys; print(sys.argv[1:]); sys.exit(7)"
    result = lockstep("exec", "--compat", "--", sys.executable, "-c", code, "--", "--compat", "-h")
    assert (result.returncode, result.stdout) == (7, "['--', '--compat', '-h']\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--compat"], "no command was given"),
        (["--emulate-gpus", "0", "true"], "no number of GPUs"),
        (["--emulate-gpus", "two", "true"], "no number of GPUs"),
    ],
)
def test_exec_refuses(arguments, message):
    with pytest.raises(LockstepError, match=message):
        execute(arguments)


def test_exec_names_a_command_that_cannot_run(tmp_path):
    result = lockstep("exec", "--", "./train.py", cwd=tmp_path)
    assert result.returncode == 2 and "Try `python ./train.py`" in result.stderr


def test_run_sets_nothing_unless_asked():
    variables = options.child_environment(options.parse(["-n", "2", __file__]))
    assert not {"PYTHONPATH", switches.COMPAT, switches.EMULATED_GPUS} & variables.keys()
