"""Chunks, bfloat16, single passes and compilation compute what the plain code does."""

import contextlib

import pytest
import torch
from helpers import SCRIPTS, OneBatch, batch_for, close, flat, gradients, is_ppo, small, update
from torch._inductor import config as inductor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmark import plain, speed

PPO_SAR, PPO_BASELINES, SAC_SAR, SAC_EAR, SAC_BASELINES = SCRIPTS
CASES = [(script, {}) for script in (PPO_SAR, SAC_SAR, SAC_EAR)]
CASES += [(script, {"algo": algo}) for script in (PPO_BASELINES, SAC_BASELINES) for algo in script.ALGORITHMS]
CASES += [(SAC_EAR, {"recipe": True})]
every_algorithm = pytest.mark.parametrize("script, settings", CASES, ids=lambda x: getattr(x, "SCRIPT", str(x)))
FROZEN = {"learning_rate": 1e-20}  # Adam's first moment then records the gradient at fixed weights


def moments(learner, name):
    return flat(learner.optimizers[name].state[parameter]["exp_avg"] for parameter in learner.players[name])


def objectives(script, learner):
    """All that a learner passes to its compiled function."""
    batch = batch_for(script, learner)
    if is_ppo(script):
        return [(learner.losses, batch)]
    pairs = batch.frames[:, :2]
    others = {"soda_losses": batch.obs, "keypoint_losses": pairs, "mask_losses": pairs}
    calls = [(getattr(learner, name), inputs) for name, inputs in others.items() if hasattr(learner, name)]
    return [(learner.losses, batch, True), (learner.losses, batch, False), *calls]


def test_chunked_single_pass_sar_equals_the_plain_one():
    fast = small(PPO_SAR, **FROZEN, mix_styles=False, chunk_size=5, num_minibatches=1, update_epochs=1)
    slow = plain.PlainSAR(fast.args, (16, 16, 3), 5)
    slow.load_state_dict(fast.state_dict())
    logs = [update(PPO_SAR, learner, batch_for(PPO_SAR, learner, 16)) for learner in (fast, slow)]
    assert close(logs[0]["divergence"], logs[1]["divergence"])
    assert all(close(moments(fast, name), moments(slow, name)) for name in fast.players)


@pytest.mark.parametrize(
    "script, settings",
    [
        (SAC_BASELINES, {}),
        (SAC_SAR, {"mix_styles": False}),
        (SAC_EAR, {"aug_strength": 0.0, "factorize": False, "sep_coef": 0.0, "recon_coef": 0.0}),
    ],
)
def test_single_pass_sac_equals_the_plain_one(script, settings, monkeypatch):
    monkeypatch.setattr(torch, "randn_like", torch.ones_like)  # the two draw their noise in another order
    fast, slow = (small(script, **FROZEN, **settings, augmentation="none") for _ in range(2))
    update(script, fast, batch_for(script, fast))
    plain.plain_sac_update(plain.make_plain(slow), OneBatch(batch_for(script, slow)))
    assert all(close(moments(fast, name), moments(slow, name)) for name in fast.players)


def test_fused_adam_on_channels_last_weights_takes_plain_adams_step():
    fast, slow = small(SAC_EAR), plain.make_plain(small(SAC_EAR))
    before, grads = flat(fast.parameters()), [torch.randn(parameter.shape) for parameter in fast.players["critic"]]
    fast.descend({"critic": grads})
    slow.descend({"critic": grads})
    assert close(flat(fast.parameters()) - before, flat(slow.parameters()) - before)


@pytest.mark.parametrize(
    "script, settings", [(PPO_SAR, {}), (SAC_SAR, {}), (SAC_EAR, {"aug_strength": 0.0, "dropout": 0.0})]
)
def test_bfloat16_points_the_way_that_float32_does(script, settings):
    learner = small(script, **settings)
    _, *inputs = objectives(script, learner)[0]
    exact, exact_logs = gradients(learner, *inputs)
    learner.dtype = torch.bfloat16
    rough, logs = gradients(learner, *inputs)
    assert all(value.dtype == torch.float32 for value in logs.values())
    assert all(torch.cosine_similarity(rough[name], exact[name], dim=0) > 0.95 for name in exact)
    assert close(flat(logs.values()), flat(exact_logs.values()), 0.05) and not close(
        *map(flat, (rough.values(), exact.values())), 1e-6
    )


class NoHostReads(TorchDispatchMode):
    """Refuses the operations that make CUDA wait for the host: value reads, data-dependent shapes, uploads."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        masks = function is torch.ops.aten.index.Tensor and any(
            x is not None and x.dtype == torch.bool for x in args[1]
        )
        dynamic = torch.Tag.dynamic_output_shape in function.tags and function is not torch.ops.aten.index.Tensor
        assert not (masks or dynamic or torch.Tag.data_dependent_output in function.tags), function
        assert function is not torch.ops.aten.lift_fresh.default or args[0].ndim == 0, "a tensor made on the host"
        return function(*args, **kwargs or {})


@every_algorithm
def test_an_update_is_one_static_graph_that_never_waits_for_the_host(script, settings):
    learner = small(script, **settings)
    learner.arm = "color_jitter"
    torch._dynamo.reset()
    graph = torch.compile(learner.gradients, backend="eager", fullgraph=True, dynamic=False)
    for call in objectives(script, learner):
        torch.manual_seed(0)
        with torch._dynamo.config.patch(trace_autograd_ops=True):
            traced = graph(*call)[0]
        torch.manual_seed(0)
        with NoHostReads():
            eager = learner.gradients(*call)[0]
        assert all(close(flat(traced[name]), flat(eager[name])) for name in eager)


def test_the_checks_for_the_host_can_fail():
    with pytest.raises(AssertionError), OneDevice():
        torch.ones(2, device="meta")[torch.arange(2)]
    for read in (lambda x: x.sum().item(), lambda x: x[x > 0], torch.nonzero):
        with pytest.raises(AssertionError), NoHostReads():
            read(torch.ones(2))


class OneDevice(TorchDispatchMode):
    """Refuses an operation on tensors of two devices, as CUDA does. Scalars and copies may cross."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        devices = {x.device for x in tree_leaves((args, kwargs)) if torch.is_tensor(x) and x.ndim}
        assert len(devices) < 2 or function is torch.ops.aten.copy_.default, function
        return function(*args, **kwargs or {})


@every_algorithm
def test_an_update_leaves_nothing_on_the_host(script, settings, monkeypatch):
    """The meta device stands in for a GPU: it is not the CPU, and its values cannot be read."""
    monkeypatch.setattr(script, "device_and_dtype", lambda args: (torch.device("meta"), torch.float32))
    monkeypatch.setattr(torch, "autocast", lambda *args, **kwargs: contextlib.nullcontext())
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)  # move them in place, as to CUDA
    learner = small(script, **settings)
    learner.arm = "color_jitter"
    for objective, *inputs in objectives(script, learner):
        inputs = tree_map_only(torch.Tensor, lambda x: x.to("meta"), inputs)
        with OneDevice():
            grads, _ = learner.gradients(objective, *inputs)
        assert {grad.device.type for grad in tree_leaves(grads)} == {"meta"}


@pytest.mark.parametrize(
    "script, updates",
    [(PPO_SAR, [0, 0]), (SAC_SAR, [0, 2]), (SAC_EAR, [0, 1])],
    ids=["ppo", "sar", "ear without the actor"],
)
@inductor.patch({"fallback_random": True, "cpp.vec_isa_ok": False})  # scalar code compiles much sooner
def test_the_compiled_update_equals_the_eager_one(script, updates):
    """The first update is eager in both. On CUDA, test_check.py does this for every algorithm."""
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    sizes = {"num_minibatches": 1, "update_epochs": 1} if is_ppo(script) else {}
    eager, compiled = (small(script, **FROZEN, **sizes, compile=flag) for flag in (False, True))
    for learner in eager, compiled:
        for learner.updates in updates:
            for optimizer in learner.optimizers.values():
                optimizer.param_groups[0]["betas"] = 0.0, 0.9  # the first moment is then the last gradient
            update(script, learner, batch_for(script, learner), seed=learner.updates)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    assert all(close(moments(compiled, name), moments(eager, name), 0.01) for name in eager.players)


@pytest.mark.parametrize("family, size", [("procgen", 64), ("control", 2)])
def test_the_speed_benchmark_reports_every_row_it_is_asked_for(family, size, capsys):
    flags = "--eval-episodes 1 --image-size 16" + " --fast-render --hidden-dim 16" * (family == "control")
    speed.main(speed.Args(family, only=("sar", "plain sar"), rounds=1, updates=1, batch_size=size, flags=flags))
    rows = [[cell.strip() for cell in line.split("|")[1:]] for line in capsys.readouterr().out.splitlines()[-3:]]
    assert [row[0] for row in rows] == ["ppo" if family == "procgen" else "sac", "sar", "plain sar"]
    for row in rows:  # each phase was met, and none counts twice
        shares = [float(cell[:-1]) for cell in row if cell.endswith("%")]
        assert len(shares) == (4 if family == "procgen" else 5) and sum(shares) < 100.5


def test_the_speed_benchmark_has_the_short_editions_as_a_yardstick(capsys):
    flags = "--eval-episodes 1 --image-size 16 --num-convs 2 --fast-render --hidden-dim 16"
    speed.main(
        speed.Args("control", only=("ear", "short ear"), preset="ear", rounds=1, updates=1, batch_size=2, flags=flags)
    )
    _, ear, short = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in capsys.readouterr().out.splitlines()[-3:]
    )
    assert short[0] == "short ear" and float(short[1]) > 0 and float(ear[-1]) > 0
