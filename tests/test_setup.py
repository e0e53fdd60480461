import shutil
import subprocess
import sys
from pathlib import Path

SETUP = Path(__file__).parents[1] / "setup.py"


def complaint(folder, prelude=""):
    imports = "import runpy, setuptools.command.build_ext, sys"
    program = f"{imports}\n{prelude}\nrunpy.run_path({str(SETUP)!r})"
    argv = [sys.executable, "-c", program, "--version"]
    result = subprocess.run(argv, cwd=folder, capture_output=True, text=True, timeout=60)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    return line


def test_another_system_is_told_in_one_line_what_it_needs():
    assert "needs Linux" in complaint(SETUP.parent, "sys.platform = 'darwin'")


def test_a_module_name_that_matches_nothing_fails_the_build(tmp_path):
    left_out = shutil.ignore_patterns("hashing.py", "__pycache__")
    shutil.copytree(SETUP.parent / "shardkv", tmp_path / "shardkv", ignore=left_out)
    assert "shardkv/store/table/hashing.py, which matches no module" in complaint(tmp_path)
