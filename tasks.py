"""Set up .venv, build veduta into it, and run a task. It needs only Python and Rust.

python tasks.py demo          classify and explain a photo
python tasks.py test          run the quick tests; further arguments go to pytest
python tasks.py test --all    also run the slow ones, and Rust's, which need a second build
python tasks.py lint          rustfmt, clippy, rustdoc, ruff, import-linter and mypy
"""

import os
import shlex
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PYTHON = ROOT / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
TASKS: dict[str, tuple[str, list[str]]] = {
    "demo": (".", ["python -m veduta demo"]),
    "test": (".[test]", ["python -m pytest -m 'not slow' --disable-warnings"]),
    "test --all": (".[test]", ["cargo test --workspace --exclude veduta-py", "python -m pytest"]),
    "lint": (
        ".[lint]",
        [
            "cargo fmt --check",
            "python -m ruff format --check",
            "python -m ruff check",
            "lint-imports --no-cache",
            "python -m mypy",
            "python -m mypy.stubtest veduta._native",
            "cargo clippy --workspace --all-targets -- -D warnings",
            "cargo doc --workspace --no-deps",
        ],
    ),
}


def run_command(program: str, *arguments: str) -> None:
    print("+", program, *arguments, flush=True)
    program = shutil.which(program, path=PYTHON.parent) or program
    environment = {"PYO3_PYTHON": str(PYTHON), "RUSTDOCFLAGS": "-D warnings"}
    if status := subprocess.call([program, *arguments], cwd=ROOT, env=os.environ | environment):
        sys.exit(status)


def main(task: str = "", *arguments: str) -> None:
    if arguments[:1] == ("--all",):
        task, arguments = f"{task} --all", arguments[1:]
    if task not in TASKS:
        sys.exit(__doc__)
    if not PYTHON.exists():
        # A copy of the interpreter may not find the libraries next to the original.
        venv.create(ROOT / ".venv", symlinks=os.name != "nt", with_pip=True)
    requirement, (*commands, last_command) = TASKS[task]
    run_command("python", "-m", "pip", "install", "--quiet", requirement)
    for command in commands:
        run_command(*shlex.split(command))
    run_command(*shlex.split(last_command), *arguments)
    if task == "demo":
        print(f"\nThe veduta command is in {PYTHON.parent}: activate .venv to use it.")


if __name__ == "__main__":
    main(*sys.argv[1:])
