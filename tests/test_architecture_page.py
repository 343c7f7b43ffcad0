"""The page shows what its example prints. `python -m tests.test_architecture_page` renews that."""

import contextlib
import io
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "architecture.md"


def outputs(page):
    names = {}
    with contextlib.redirect_stdout(io.StringIO()):
        exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    build = names["build"]
    found = {stage: str(getattr(build, stage)) for stage in ("optimised", "lowered", "fused", "selected", "planned")}
    assembly = re.sub(r"^\t", "", str(build.emitted), flags=re.MULTILINE).expandtabs(14)
    blocks = re.split(r"^(?:\.LBB|j).*\n", assembly, flags=re.MULTILINE)
    inner_loop = max(blocks, key=lambda block: block.count("vfmadd")).splitlines()
    epilogue = next(block for block in blocks if "vcmp" in block).splitlines()
    found["emitted"] = "\n".join([line for line in inner_loop if line.startswith("v")][:8])
    found["epilogue"] = "\n".join(line for line in epilogue if line.startswith("v"))
    return found


def renewed(page):
    for name, text in outputs(page).items():
        head, rest = page.split(f"```{name}\n")
        page = f"{head}```{name}\n{text}\n{rest[rest.index('```') :]}"
    return page


def test_each_stage_prints_what_the_page_shows():
    # In a new process: what earlier compiles left alive can change the choice of registers.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        assert PAGE.read_text() == process.submit(renewed, PAGE.read_text()).result()


def test_the_files_that_the_page_names_exist():
    paths = [path.as_posix() for folder in ("src", "tests") for path in (ROOT / folder).rglob("*.py")]
    named = re.findall(r"`([\w/]+\.py)`", PAGE.read_text())
    assert [name for name in named if not any(path.endswith(f"/{name}") for path in paths)] == []


if __name__ == "__main__":
    PAGE.write_text(renewed(PAGE.read_text()))
