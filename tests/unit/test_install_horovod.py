"""The installer's refusals and its cache. `make test` has run it for real before these."""

import io
import os
import tarfile

import pytest
import torch

from rankgroup._tools import horovod_install
from rankgroup._tools.cli import main


def test_every_missing_prerequisite_is_named_before_anything_is_done(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    assert main(["install-horovod", "--cache-dir", str(tmp_path / "cache")]) == 1
    message = capsys.readouterr().err
    for fix in ("apt-get install g++", "apt-get install make"):
        assert fix in message
    assert not (tmp_path / "cache").exists()


def test_a_download_with_another_hash_is_not_run(tmp_path, monkeypatch, capsys):
    script = f"open({str(tmp_path / 'ran')!r}, 'w')".encode()
    with tarfile.open(tmp_path / "horovod-0.28.1.tar.gz", "w:gz") as archive:
        member = tarfile.TarInfo("horovod-0.28.1/launcher.py")
        member.size = len(script)
        archive.addfile(member, io.BytesIO(script))
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    assert main(["install-horovod", "--cache-dir", str(tmp_path / "cache")]) == 1
    message = capsys.readouterr().err
    (log,) = tmp_path.glob("cache/*/build.log")
    assert "DO NOT MATCH THE HASHES" in log.read_text()
    assert str(log) in message
    assert not (tmp_path / "ran").exists()


def test_a_failed_build_shows_the_compilers_error(tmp_path):
    error = "a.h:12:10: fatal error: b.h: No such file or directory"
    with pytest.raises(horovod_install.InstallError, match=f"failed:\n{error}\nThe whole log"):
        horovod_install._Log(tmp_path / "log").run(["sh", "-c", "echo $ERROR; seq 100; exit 1"], {"ERROR": error})


def test_the_cache_is_keyed_by_python_torch_and_mpi(monkeypatch):
    keys = {
        horovod_install.cache_key("openmpi-4.1.4"),
        horovod_install.cache_key("openmpi-5.0.0"),
        horovod_install.cache_key(None),
    }
    monkeypatch.setattr(torch, "__version__", "9.9.9")
    keys.add(horovod_install.cache_key(None))
    monkeypatch.setattr(horovod_install.sysconfig, "get_config_var", lambda name: "cpython-399")
    keys.add(horovod_install.cache_key(None))
    monkeypatch.setenv("HOROVOD_GPU_OPERATIONS", "NCCL")
    keys.add(horovod_install.cache_key(None))
    assert len(keys) == 6
    monkeypatch.setenv("HOROVOD_GPU_OPERATIONS", " nccl")
    monkeypatch.setenv("HOROVOD_CYCLE_TIME", "5")  # read when it runs
    assert horovod_install.cache_key(None) in keys


def test_the_users_build_variables_replace_our_defaults(monkeypatch):
    given = {"HOROVOD_GPU_OPERATIONS": "nccl ", "HOROVOD_NCCL_HOME": "~/nccl", "HOROVOD_WITHOUT_MPI": "1", "HOME": "/h"}
    for name, value in {**given, "HOROVOD_WITH_TENSORFLOW": "1", "HOROVOD_GPU": ""}.items():
        monkeypatch.setenv(name, value)
    assert horovod_install.variables(has_mpi=True) == {
        "HOROVOD_GPU_OPERATIONS": "NCCL",
        "HOROVOD_NCCL_HOME": "/h/nccl",
        "HOROVOD_WITHOUT_MPI": "1",
        "HOROVOD_WITHOUT_MXNET": "1",
        "HOROVOD_WITH_GLOO": "1",
        "HOROVOD_WITH_PYTORCH": "1",
        "HOROVOD_WITH_TENSORFLOW": "1",
    }
    assert not any("Pytorch_CUDA FALSE" in new for _, _, new in horovod_install._patches())


def test_a_gpu_build_beside_a_cpu_torch_is_refused_at_once(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOROVOD_GPU_OPERATIONS", "NCCL")
    monkeypatch.setattr(torch.version, "cuda", None)
    assert main(["install-horovod", "--cache-dir", str(tmp_path / "cache")]) == 1
    assert "a torch that is built for GPUs" in capsys.readouterr().err


@pytest.mark.parametrize("arguments", [[], ["install-horovod", "--jobs", "0"]])
def test_bad_command_lines(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "usage: rankgroup" in capsys.readouterr().err
