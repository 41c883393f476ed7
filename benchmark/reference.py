"""Makes an algorithm's updates on the device's default path and in plain float32 on the CPU, and compares them."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from . import plain
from .draws import Draws
from .trial import Trial, is_ppo, quiet

UNSTEADY = ("clipfrac", "domain_accuracy")  # counts, which jump at a threshold


class Errors(NamedTuple):
    """The largest distance from the reference over all updates, as a share of the reference's size."""

    losses: float
    gradients: float  # of any one player
    steps: float  # of the weights, where plain Adam is given the same gradients


def flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten().cpu().double() for tensor in tensors])


def distance(actual: Tensor, expected: Tensor, floor: float = 1e-12) -> float:
    return ((actual - expected).norm() / expected.norm().clamp(min=floor)).nan_to_num(torch.inf).item()


def make_reference(trial: Trial) -> Any:
    """The learner again: channels first, with plain Adam, and a `backward` of its own for each player."""
    args = dataclasses.replace(trial.args, cuda=False, amp=False, compile=False)
    with mock.patch("torch.nn.init.orthogonal_"):  # slow, and the weights will be overwritten
        learner = plain.make_plain(trial.script.make_learner(args, *trial.spaces))

    def differentiate(losses: dict[str, Tensor], logs: dict[str, Tensor]) -> tuple[dict, dict]:
        grads = {}
        for name, loss in losses.items():
            learner.zero_grad()
            loss.backward(retain_graph=True)
            grads[name] = [parameter.grad for parameter in learner.players[name]]
        learner.zero_grad()
        return grads, {name: value.detach() for name, value in logs.items()}

    def update_minibatch(rollout: Any, indices: Tensor) -> dict[str, Tensor]:
        """Styles mix within a chunk, so it keeps the device's chunks. It sums their losses, not their gradients."""
        parts = [(len(chunk) / len(indices), learner.losses(rollout.take(chunk))) for chunk in learner.chunks(indices)]
        means: Any = ({name: sum(w * part[i][name] for w, part in parts) for name in parts[0][1][i]} for i in (0, 1))
        grads, logs = differentiate(*means)
        learner.descend(grads, args.max_grad_norm)
        return logs

    learner.differentiate = differentiate
    if is_ppo(trial.script):
        learner.update_minibatch, learner.chunks = update_minibatch, trial.learner.chunks
    else:
        with quiet():
            learner.load_data()
    return learner


def plain_styles(script: Any) -> contextlib.AbstractContextManager:
    """Autograd's own derivative of the mean and the variance."""

    def style_of(z: Tensor) -> Any:
        return script.Style(z.mean((2, 3), keepdim=True), z.var((2, 3), correction=0, keepdim=True))

    return mock.patch.object(script, "style_of", style_of, create=True)


def left_half(frames: Tensor, threshold: float) -> Tensor:
    """A label for VAI. Untrained keypoints give empty ones, on which batch normalisation only amplifies rounding."""
    columns = torch.arange(frames.shape[3], device=frames.device) < frames.shape[3] // 2
    return columns.float().expand(len(frames), 1, *frames.shape[2:])


def compare(trial: Trial, updates: int) -> Errors:
    """Each update starts from equal weights, and has equal data and equal random draws."""
    script, fast, slow = trial.script, trial.learner, make_reference(trial)
    draws = Draws([fast.device, slow.device])
    with torch.no_grad():  # away from the start, where the policy ignores its input and many gradients vanish
        for parameter in fast.parameters():
            parameter += 0.01 * torch.randn_like(parameter) * (parameter.ndim < 2 or parameter[0].numel() <= 1024)
    taken: list[dict[str, list[Tensor]]] = []
    errors: dict[str, list[float]] = {name: [] for name in Errors._fields}
    descend = type(fast).descend

    def record(grads: dict[str, list[Tensor]], max_norm: float | None = None) -> None:
        taken.append({name: [grad.to("cpu", copy=True) for grad in parts] for name, parts in grads.items()})
        descend(fast, grads, max_norm)

    def repeat(grads: dict[str, list[Tensor]], max_norm: float | None = None) -> None:
        theirs = taken.pop(0)
        errors["gradients"] += [distance(flat(theirs[name]), flat(grads[name])) for name in theirs | grads]
        descend(slow, theirs, max_norm)

    fast.descend, slow.descend = record, repeat
    for learner in fast, slow:
        draws.fix_dropout(learner)
        if hasattr(learner, "transporter"):
            learner.transporter.foreground = left_half
    for index in range(updates):
        if is_ppo(script):
            step = index * trial.args.total_timesteps // updates  # DARL's reversal grows with it
            rollout = trial.collector.collect()[0]
            inputs, on_cpu = [rollout, step], [script.Batch(*(column.cpu() for column in rollout)), step]
        else:
            trial.collector.step()
            replay, ends = copy.copy(trial.replay), trial.replay.draw(4096)  # it draws again until it has enough,
            replay.draw = lambda count, ends=ends: ends[:count]  # so fixed numbers could keep it from ever ending
            inputs, on_cpu = [replay], [copy.copy(replay)]
            vars(on_cpu[0]).update(device=slow.device, frames=trial.replay.frames.cpu(), steps=trial.replay.steps.cpu())
        slow.load_state_dict(copy.deepcopy(fast.state_dict()))
        before = flat(fast.parameters())
        draws.renew()
        with mock.patch.object(script, "torch", draws.torch):
            logs = {name: value.to("cpu", copy=True) for name, value in fast.update(*inputs).items()}
            with plain_styles(script):
                expected = slow.update(*on_cpu)
        terms = [name for name, value in expected.items() if value.ndim == 0 and name not in UNSTEADY]
        errors["losses"] += [distance(flat([logs[name]]), flat([expected[name]]), floor=0.1) for name in terms]
        errors["steps"].append(distance(flat(fast.parameters()) - before, flat(slow.parameters()) - before))
    return Errors(*map(max, errors.values()))
