#!/usr/bin/env bash
# EAR Table 3: the agents of Table 2, tested before video backgrounds.
source "$(dirname "$0")/grid.sh"

family=ear_control seeds=10 steps=500000
tasks=(walker-{walk,stand} cartpole-{swingup,balance} ball_in_cup-catch finger-{spin,turn_easy} cheetah-run)
suites=(video_easy) curve_suites=(clean)

method sac sac_dmc_baselines.py --algo sac --preset ear
for algo in dr pad soda svea vai; do
    method $algo sac_dmc_baselines.py --algo $algo
done
method ear sac_dmc_ear.py

run_grid --paper ear_table3
