#!/usr/bin/env bash
# In neither paper: does EAR learn a task whose first rewards come late, and as fast as without its losses?
# The network is one that a CPU core trains in ten minutes. EAR keeps its default dropout.
source "$(dirname "$0")/grid.sh"

family=collapse seeds=2 first_seed=101 steps=7000 episodes=20 idle=true
tasks=(finger-spin) suites=(clean) curve_suites=(clean)
flags=(
    --fast-render --image-size 40 --frame-stack 2 --action-repeat 4 --episode-length 240 --augmentation shift
    --preset sar --num-convs 3 --num-filters 12 --hidden-dim 128 --batch-size 32 --learning-starts 500
    --gamma 0.95 --tau 0.05 --encoder-tau 0.05 --policy-frequency 1 --target-network-frequency 1
    --alpha-learning-rate 1e-3 --eval-every 1000
)

method ear sac_dmc_ear.py
method no_losses sac_dmc_ear.py --sep-coef 0 --recon-coef 0 --ess-coef 0

run_grid --each-run
