import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import batch_for, close, filled_replay, flat, gradient_of, gradients, small, toy_flags, train

import sac_dmc_baselines as sac


def test_a_window_has_n_steps_unless_its_episode_or_the_buffer_ends():
    replay = filled_replay(sac, small(sac, algo="drqv2").args, [(5, False), (4, True), (3, False)])
    batch = sac.n_step_batch(replay, 300, 3, 0.5)
    seen = set()
    for frames, action, reward, terminated in zip(batch.frames[:, :, 0, 0, 0].tolist(), *batch[1:], strict=True):
        k = round(100 * action[0].item())
        start, end = next(pair for pair in [(1, 5), (6, 9), (10, 12)] if k <= pair[1])
        last = min(k + 2, end)
        assert frames == [i if i >= start else 200 for i in (k - 3, k - 2, k - 1, last - 2, last - 1, last)]
        assert reward == sum(0.5 ** (i - k) * i for i in range(k, last + 1))
        assert 0.5 * (1 - terminated) == (0 if last == 9 else 0.5 ** (last - k + 1))
        seen.add(k)
    assert seen == set(range(1, 13))


def test_its_losses_and_their_routes_are_its_papers():
    learner = small(sac, algo="drqv2", augmentation="none")
    learner.schedule(50_000)  # half of the way from 1 to 0.1
    agent, critic, batch = learner.agent, learner.critic, batch_for(sac, learner)
    with torch.no_grad():
        agent.actor.head[-1].bias += 1.5  # so that some actions are clamped
    grads, _ = gradients(learner, batch, True)

    def encode(obs):
        return agent.encoder.late(agent.encoder.early[1:](obs / 255 - 0.5))

    def noisy(features):
        mean = agent.actor.head(agent.actor.project(features)).tanh()
        return mean, (mean + (0.55 * torch.randn(8, 2)).clamp(-0.3, 0.3)).clamp(-1, 1).detach()

    torch.manual_seed(2)
    following = encode(batch.next_obs)
    value = torch.min(*learner.target_critic(learner.target_critic.project(following), noisy(following)[1]))
    target = (batch.reward + 0.99 * (1 - batch.terminated) * value).detach()
    features = encode(batch.obs)
    loss = sum(F.mse_loss(q, target) for q in critic(critic.project(features), batch.action))
    mean, action = noisy(features)
    assert (action == 1).any()
    slope = gradient_of(-torch.min(*critic(critic.project(features), action.requires_grad_())).mean(), [action])
    assert close(grads.pop("critic"), gradient_of(loss, [*agent.encoder.parameters(), *critic.parameters()]))
    assert close(grads.pop("actor"), gradient_of(mean.flatten() @ slope, agent.actor.parameters())) and not grads


def test_it_updates_in_every_second_step_and_none_for_the_random_ones():
    learner = small(sac, algo="drqv2")
    replay, moved = filled_replay(sac, learner.args, [(9, False)]), []
    assert learner.updates == learner.updates_due(2000) == 2000
    for _ in range(4):
        before = flat(learner.target_critic.parameters())
        learner.update(replay)
        moved.append(not torch.equal(flat(learner.target_critic.parameters()), before))
    assert moved == [True, False, True, False]


@pytest.mark.parametrize(
    "task, expected", [("walker-walk", (1, 512, 100_000, 2)), ("cheetah-run", (3, 256, 500_000, 2))]
)
def test_its_defaults_are_its_authors(task, expected):
    args = sac.make_args(algo="drqv2", env_id=task)
    assert (args.n_step, args.batch_size, args.noise_steps, args.action_repeat) == expected


def test_it_learns_a_pixel_task(tmp_path):
    flags = "--algo drqv2 --total-timesteps 500 --noise-steps 500 --learning-rate 1e-3 --gamma 0.3 --batch-size 16"
    results = train(sac, toy_flags(sac) + flags + " --frame-stack 1 --eval-episodes 5", tmp_path)
    assert np.mean(results["eval"]["toys:BoxSide-v0"]) > 7.5  # chance has 4 of 8
