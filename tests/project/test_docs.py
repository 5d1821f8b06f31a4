"""Every Python block of the README and the docs runs. The blocks of one page share a namespace."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch_process
from extras import is_installed

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PYTHON_BLOCK = re.compile(r"^( *)```python[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
EXTRA_IMPORT = re.compile(r"^(?:import|from) (hypothesis|jax|torch)\b", re.MULTILINE)


def script_of(markdown):
    """The page's blocks as one script, with each line at its own number, so that tracebacks match the page."""
    script = ""
    for block in PYTHON_BLOCK.finditer(markdown):
        script += "\n" * (markdown.count("\n", 0, block.start(2)) - script.count("\n"))
        script += textwrap.dedent(block[2])
    return script


def test_script_keeps_only_python_blocks_at_their_lines():
    page = "Text\n```python\na = 1\n```\n```sh\nmake\n```\n- Item\n  ```python\n  b = a\n  ```\n"
    assert script_of(page) == "\n\na = 1\n\n\n\n\n\n\nb = a\n"


@pytest.mark.parametrize("page", [x for x in PAGES if script_of(x.read_text("utf-8"))], ids=lambda page: page.name)
def test_page_runs(page, tmp_path):
    # In a process of its own, since a page may change the thread count or the environment.
    script = tmp_path / f"{page.stem}_md.py"
    script.write_text(script_of(page.read_text("utf-8")), "utf-8")
    extras = EXTRA_IMPORT.findall(script.read_text("utf-8"))
    for package in extras:
        if not is_installed(package):
            pytest.skip(f"{package} is not installed")
    if "torch" in extras:
        output = torch_process.output_of(script, folder=tmp_path)
    else:
        run = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
        output = run.stdout
    if page.name == "architecture.md":  # whose listings must be the real ones
        listings = re.findall(r"^```text\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)
        assert listings and all(listing in output for listing in listings)
