#!/usr/bin/env bash
# EAR Table 2: seven methods on eight control tasks, tested under random colours.
source "$(dirname "$0")/grid.sh"

family=ear_control seeds=10 steps=500000
tasks=(walker-{walk,stand} cartpole-{swingup,balance} ball_in_cup-catch finger-{spin,turn_easy} cheetah-run)
suites=(color_hard) curve_suites=(clean)

method sac sac_dmc_baselines.py --algo sac --preset ear
for algo in dr pad soda svea vai; do
    method $algo sac_dmc_baselines.py --algo $algo
done
method ear sac_dmc_ear.py

run_grid --paper ear_table2 --curves --smoothing 0.6
