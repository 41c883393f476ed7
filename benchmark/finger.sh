#!/usr/bin/env bash
# In neither paper: SAR, EAR and our recipe on finger-spin, at a size that a CPU core can train.
# All have the same network and the same shifts, so DrQ is the control for each.
source "$(dirname "$0")/grid.sh"

family=finger seeds=1 first_seed=101 steps=14000 episodes=30 idle=true
tasks=(finger-spin) suites=(clean color_hard video_easy video_hard) curve_suites=(clean)
flags=(
    --fast-render --image-size 48 --frame-stack 2 --action-repeat 4 --episode-length 500 --augmentation shift
    --preset sar --num-convs 3 --num-filters 16 --hidden-dim 256 --batch-size 64 --learning-starts 500
    --gamma 0.95 --tau 0.05 --encoder-tau 0.05 --policy-frequency 1 --target-network-frequency 1
    --alpha-learning-rate 1e-3 --eval-every 2000
)

method drq sac_dmc_baselines.py --algo drq
method sar sac_dmc_sar.py
method ear sac_dmc_ear.py
method recipe sac_dmc_ear.py --recipe

run_grid
