"""CUDA's fused kernels give what the reference interpreter gives, however little of a tile fits in shared memory."""

import fake_cupy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from property_tests.harness import examples, staged, whole
from property_tests.test_tiles import row_programs
from stagejit.backends.cupy import regions, schedule, tiling
from stagejit.fuse.loop_ir import Product
from stagejit.testing.program import assert_agree

fake_cupy.needed()

# Each has the points in a tile and the share of the card's shared memory to use.
SETTINGS = {"as shipped": (tiling._TILE_POINTS, tiling._SHARED_FRACTION), "cramped": (64, 0.005)}


def paths_of(plan):
    if plan.rows == 1:
        return {"one block"}
    reached = {
        "several tiles": plan.rows > plan.blocks * plan.capacity,
        "a ragged tile": plan.rows % plan.capacity > 0,
        "a product": any(isinstance(launch, Product) for each in plan.rounds for launch, _ in each),
        "shared memory": plan.shared_bytes > 0,
        "spilling": plan.spill_bytes > 0,
        "a sum over rows": bool(plan.after),
    }
    return {name for name, happened in reached.items() if happened}


@pytest.mark.parametrize("name", SETTINGS)
def test_tiles_equal_the_reference(name, monkeypatch):
    reached, build = set(), schedule.tile_kernel
    monkeypatch.setattr(
        schedule, "tile_kernel", lambda plan, *rest: reached.update(paths_of(plan)) or build(plan, *rest)
    )
    monkeypatch.setenv("STAGEJIT_CUDA_TILES", "1")
    monkeypatch.setattr(regions, "_MEAN_CYCLES_WORTH_TILING", 0)
    monkeypatch.setattr(tiling, "_TILE_POINTS", SETTINGS[name][0])
    monkeypatch.setattr(tiling, "_SHARED_FRACTION", SETTINGS[name][1])
    monkeypatch.setattr("stagejit.backends.cupy.executable.card_of", lambda _: tiling.Card(3, 99 << 10))

    @examples(5)
    @given(row_programs(salt=name), st.sampled_from([staged, whole]))
    def check(program, compile_):
        assert_agree(program, compile_(program, backend="cupy")(), compile_(program, backend="numpy")())

    check()
    assert reached >= {"one block", "a ragged tile", "a product", "shared memory", "a sum over rows"}
    assert name != "cramped" or reached >= {"several tiles", "spilling"}
