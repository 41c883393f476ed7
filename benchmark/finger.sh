#!/usr/bin/env bash
# In neither paper: SAR, EAR, our recipe and their baselines on finger-spin, at a size that a CPU core can train.
# All have the same network and the same shifts, so DrQ is the control for each.
# The settings were chosen on seed 101, and are frozen.
source "$(dirname "$0")/grid.sh"

family=finger seeds=5 steps=30000 episodes=10 idle=true
tasks=(finger-spin) curve_suites=(clean)
suites=(clean {color,video}_{easy,hard} distracting:0.1 moderate {rotate,shift}_{easy,hard})
flags=(
    --fast-render --image-size 42 --frame-stack 2 --action-repeat 3 --augmentation shift
    --preset sar --num-convs 3 --num-filters 16 --hidden-dim 256 --batch-size 32 --learning-starts 500
    --gamma 0.9 --tau 0.2 --encoder-tau 0.2 --policy-frequency 1 --target-network-frequency 1
    --init-alpha 0.02 --alpha-learning-rate 1e-3 --eval-every 5000
)

method drq sac_dmc_baselines.py --algo drq
method svea sac_dmc_baselines.py --algo svea --strong-augmentation overlay
method sada sac_dmc_baselines.py --algo sada
method sar sac_dmc_sar.py
method ear_no_losses sac_dmc_ear.py --dropout 0 --sep-coef 0 --recon-coef 0 --ess-coef 0
method ear sac_dmc_ear.py --dropout 0
method recipe sac_dmc_ear.py --recipe

# Without the control, there is nothing to subtract.
if [[ " ${given_methods[*]:-drq} " == *" drq "* ]]; then run_grid --control drq; else run_grid; fi
