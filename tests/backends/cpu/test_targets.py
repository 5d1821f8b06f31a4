"""Code for other processors: run where this one can, and otherwise compiled."""

import re
from dataclasses import replace

import llvmlite.binding as llvm
import pytest
from cpu_workload import arrays, check, output_of, start, step

import stagejit as sj
from stagejit.backends.cpu import jit, program, target

FEATURES = llvm.get_host_cpu_features()
LEVELS = {"avx2": "avx2", "sse": "sse4.2"}

# Prints the widths of the registers in the packed arithmetic of the workload's kernels.
WIDTHS = """
import re
from stagejit.backends.cpu import jit, target
listings, load = [], jit.load_all
jit.load_all = lambda fns: listings.extend(jit.machine_code_listing(fn, target.host()) for fn in fns) or load(fns)
sj.set_num_threads(2)
for dtype in ("float32", "float64"):
    check(sj.compile(step), arrays(dtype))
print(*set(re.findall(r"(?:mul|fmadd\\d+)p[sd]\\s.*%([xyz]mm)", "\\n".join(listings))))
"""


@pytest.mark.parametrize(("level", "widest"), [("avx2", "ymm"), ("sse", "xmm")])
def test_a_restricted_processor_is_right_and_uses_its_whole_width(level, widest):
    if not FEATURES.get(LEVELS[level]):
        pytest.skip(f"this processor has no {level}")
    assert max(output_of(start(WIDTHS, STAGEJIT_CPU=level)).split()) == widest


def test_an_unknown_level_raises():
    with pytest.raises(AssertionError, match="ValueError: STAGEJIT_CPU=pentium"):
        output_of(start(STAGEJIT_CPU="pentium"))


@pytest.mark.parametrize(
    ("other", "vector_fma"),
    [(target.AVX512, r"vfmadd\d+p[sd]\s.*%zmm"), (target.NEON, r"fmla\s+v\d+\.(4s|2d)")],
    ids=["AVX-512", "NEON"],
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_another_processors_schedule_is_right_here_and_compiles_for_it(other, vector_fma, dtype, monkeypatch):
    """LLVM splits or joins the vectors to suit this processor."""
    here = replace(target.host(), vector_bytes=other.vector_bytes, registers=other.registers)
    specs, schedule = set(), program.schedule

    def watched(*args):
        call = schedule(*args)
        specs.add(call.spec)
        return call

    monkeypatch.setattr(program, "host", lambda: here)
    monkeypatch.setattr(program, "schedule", watched)
    check(sj.compile(step), arrays(dtype))

    listings = {}
    for spec in specs:
        kind = type(spec).__name__
        listings[kind] = listings.get(kind, "") + jit.machine_code_listing(spec.render(), other)
    assert listings.keys() >= {"LoopSpec", "ProductSpec", "PackSpec"}
    assert re.search(vector_fma, listings["LoopSpec"])
    assert re.search(vector_fma, listings["ProductSpec"])
