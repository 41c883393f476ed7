#!/usr/bin/env bash
# In neither paper: does EAR learn a task that pays only inside its target, and as fast as without its losses?
# Episodes are short, so that the agent meets many targets. EAR keeps its default dropout.
source "$(dirname "$0")/grid.sh"

family=sparse seeds=2 first_seed=101 steps=16000 episodes=400 idle=true
tasks=(reacher-easy) suites=(clean) curve_suites=(clean)
flags=(
    --fast-render --image-size 32 --frame-stack 2 --action-repeat 6 --episode-length 120 --augmentation shift
    --preset sar --num-convs 3 --num-filters 16 --hidden-dim 128 --batch-size 32 --learning-starts 1000
    --gamma 0.85 --tau 0.05 --encoder-tau 0.05 --policy-frequency 1 --target-network-frequency 1
    --alpha-learning-rate 1e-3 --eval-every 0
)

method ear sac_dmc_ear.py
method no_losses sac_dmc_ear.py --sep-coef 0 --recon-coef 0 --ess-coef 0

run_grid --each-run
