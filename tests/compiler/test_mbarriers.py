"""A ring of stages between two waves, and what the simulator reports where its mbarriers are misused."""

from dataclasses import replace

import pytest
import torch

from deltawave.compiler.control import barrier, loop, role, thread_id, wave_id
from deltawave.compiler.ir import BF16, F32
from deltawave.compiler.matrix import FragmentLayout
from deltawave.compiler.mbarrier import Mbarriers
from deltawave.compiler.shared_tile import Product, SharedTile, Term
from deltawave.compiler.simulator import KernelFault
from deltawave.compiler.tensor import Tensor
from deltawave.compiler.values import constant
from deltawave.runtime.simulator import SimulatorRuntime

from support.backends import HOPPER
from support.kernels import launch

TURNS, STAGES = 6, 2


def ring(backend, waits_for_room=True, lag=0, readers=1, gives_back=True):
    def body(x, out):
        box, lane = Tensor.shared("box", F32, STAGES, 32), thread_id() % 32
        full, empty = Mbarriers("full", STAGES, 1), Mbarriers("empty", STAGES, readers)
        barrier()
        with role(wave_id() == 0), loop(0, TURNS) as turn:
            if waits_for_room:
                empty.wait(turn % STAGES, turn // STAGES - 1)
            box[turn % STAGES, lane].store(x[turn * 32 + lane].load())
            full.arrive(turn % STAGES)
        with role(wave_id() == 1), loop(0, TURNS) as turn:
            full.wait(turn % STAGES, turn // STAGES - lag)
            out[turn * 32 + lane].store(box[turn % STAGES, 31 - lane].load())
            if gives_back:
                empty.arrive(turn % STAGES)

    return launch(backend, body, torch.arange(32.0 * TURNS), torch.empty(32 * TURNS), 1, waves=2)


def test_a_ring_passes_every_turn_on(gpu_backend):
    if not gpu_backend.target.has_mbarriers:
        with pytest.raises(ValueError, match="has no mbarriers"):
            ring(gpu_backend)
        return
    assert torch.equal(ring(gpu_backend), torch.arange(32.0 * TURNS).view(TURNS, 32).flip(1).flatten())


@pytest.mark.parametrize(
    ("misuse", "fault"),
    [
        ({"waits_for_room": False}, "race|deadlock"),
        ({"lag": 1}, "race|deadlock"),
        ({"readers": 2}, "deadlock"),
        ({"gives_back": False}, "deadlock"),
    ],
)
def test_a_misused_ring(simulator, misuse, fault):
    with pytest.raises(KernelFault, match=fault):
        ring(simulator, **misuse)


def test_an_arrival_orders_only_what_came_before_it(simulator):
    def body(x, out):
        box, ready = Tensor.shared("box", F32, 32), Mbarriers("ready", 1, 1)
        barrier()
        with role(wave_id() == 0):
            ready.arrive(0)
            box[thread_id()].store(1.0)
        with role(wave_id() == 1):
            ready.wait(0, 0)
            out[thread_id()].store(box[thread_id() % 32].load())

    with pytest.raises(KernelFault, match=r"race: .* writes box where .* reads"):
        launch(simulator, body, torch.empty(1), torch.empty(64), 1, waves=2)


@pytest.mark.parametrize("is_fenced", [True, False])
def test_wgmma_sees_a_tile_only_after_a_proxy_fence(is_fenced):
    def body(x, out):
        tile, ready = SharedTile.shared("tile", 1, 1, 1)(0), Mbarriers("ready", 1, 1)
        barrier()
        with role(wave_id() == 4):
            tile.memory.flattened.starting_at(thread_id() % 32 * 16).store(constant(1.0, F32, 16))
            ready.arrive(0, fills_tiles=is_fenced)
        with role(wave_id() < 4):
            ready.wait(0, 0)
            ones = constant(1.0, BF16, FragmentLayout.here().width)
            out[thread_id()].store(Product(tile, [Term([ones], 0)], 1).result()[0][0][0])

    def run():
        return launch(SimulatorRuntime(replace(HOPPER, matrix="wgmma")), body, torch.empty(1), torch.empty(128), 1, 5)

    if is_fenced:
        assert (run() == 16).all()
    else:
        with pytest.raises(KernelFault, match=r"race: .* writes tile where .* reads"):
            run()
