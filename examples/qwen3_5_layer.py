"""A Hugging Face Qwen3.5 layer, with random weights, run by deltawave on the layer's own tensors and cache.

Each library takes its copy of the cache through a prompt and then 64 single tokens, and they must agree.

Usage: python examples/qwen3_5_layer.py [DEVICE]
"""

import copy
import sys

import torch
from torch import Tensor
from transformers import DynamicCache, Qwen3_5TextConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

import deltawave as dw

BATCH, PROMPT, STEPS, TOLERANCE = 2, 100, 64, 1e-4


def pools(cache: DynamicCache) -> tuple[Tensor, Tensor]:
    """Views of the cache: its state is `[B, Hv, DK, DV]`, and it keeps one tap more than the conv needs."""
    return cache.layers[0].recurrent_states[0].mT, cache.layers[0].conv_states[0][..., 1:]


def forward(layer: Qwen3_5GatedDeltaNet, x: Tensor, cache: DynamicCache) -> Tensor:
    """All that lies between the layer's projections is one call, which updates the cache in place."""
    state, taps = pools(cache)
    q, k, v = layer.in_proj_qkv(x).split([layer.key_dim, layer.key_dim, layer.value_dim], dim=-1)
    q, k = (part.unflatten(-1, (-1, layer.head_k_dim)) for part in (q, k))
    v, z = (part.unflatten(-1, (-1, layer.head_v_dim)) for part in (v, layer.in_proj_z(x)))
    parts = {
        "gate": dw.Gate(layer.A_log, layer.dt_bias),
        "conv": dw.Conv(taps, layer.conv1d.weight[:, 0]),
        "norm": dw.Norm(z, layer.norm.weight, layer.layer_norm_epsilon),
    }
    operation = dw.decode if x.shape[1] == 1 else dw.prefill
    out = operation(q, k, v, layer.in_proj_a(x), layer.in_proj_b(x), state, **parts)
    return layer.out_proj(out.flatten(-2))


@torch.no_grad()
def main(device: str) -> int:
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # Or transformers' conv would be the less exact of the two.
    config = Qwen3_5TextConfig(hidden_size=512, num_hidden_layers=1, layer_types=["linear_attention"])
    layer, theirs = Qwen3_5GatedDeltaNet(config, layer_idx=0).to(device), DynamicCache(config=config)
    layer.dt_bias.uniform_(-7, -2)  # Slow decays, as trained layers have, so that the state matters.
    layer(torch.randn(BATCH, 5, config.hidden_size, device=device), theirs)  # This makes the cache's tensors.
    ours = copy.deepcopy(theirs)

    inputs = [torch.randn(BATCH, count, config.hidden_size, device=device) for count in (PROMPT, *[1] * STEPS)]
    want = [torch.cat([layer(x, theirs) for x in inputs], dim=1), *pools(theirs)]
    got = [torch.cat([forward(layer, x, ours) for x in inputs], dim=1), *pools(ours)]
    errors = [float((x - y).norm() / y.norm()) for x, y in zip(got, want, strict=True)]
    print(
        "Relative error after {} steps on {}: outputs {:.1e}, state {:.1e}, taps {:.1e}".format(STEPS, device, *errors)
    )
    return 0 if all(error <= TOLERANCE for error in errors) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1] if len(sys.argv) > 1 else "cuda" if torch.cuda.is_available() else "cpu"))
