#!/usr/bin/env bash
# In neither paper: does it generalize at a size that one CPU core trains in about an hour?
# All methods have the same small network. docs/results.md says how the settings were chosen.
source "$(dirname "$0")/grid.sh"

family=generalization seeds=3 steps=4000 episodes=20
tasks=(cartpole-balance)
suites=(clean color_hard video_easy video_hard) curve_suites=(clean)
flags=(
    --preset sar --image-size 32 --num-filters 16 --hidden-dim 128 --augmentation shift
    --episode-length 240 --fast-render --batch-size 64 --learning-starts 500
    --gamma 0.9 --tau 0.05 --policy-frequency 1 --target-network-frequency 1
)

method sac sac_dmc_baselines.py --algo sac
method svea sac_dmc_baselines.py --algo svea
method sar sac_dmc_sar.py
method ear_no_losses sac_dmc_ear.py --dropout 0 --sep-coef 0 --recon-coef 0 --ess-coef 0
method ear sac_dmc_ear.py --dropout 0

run_grid
