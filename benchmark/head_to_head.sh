#!/usr/bin/env bash
# In neither paper: the ten control methods of the two papers with EAR's network, on the suites of both.
# It shares runs with EAR Table 2.
source "$(dirname "$0")/grid.sh"

family=ear_control seeds=5 steps=500000 flags=(--preset ear)
tasks=(walker-walk cartpole-swingup ball_in_cup-catch finger-spin cheetah-run reacher-easy)
suites=(clean color_{easy,hard} video_{easy,hard} moderate hard dmcgb_distracting:0.1) curve_suites=(clean)

for algo in sac dr curl drq pad soda svea; do
    method $algo sac_dmc_baselines.py --algo $algo
done
method vai_same_network sac_dmc_baselines.py --algo vai # in Table 2, `vai` has its own encoder
method sar sac_dmc_sar.py
method ear sac_dmc_ear.py

run_grid --curves --smoothing 0.6
