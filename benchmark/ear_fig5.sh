#!/usr/bin/env bash
# EAR Fig. 5: the agents of Table 2 under the Generalization Benchmark's Distracting Control.
source "$(dirname "$0")/grid.sh"

family=ear_control seeds=10 steps=500000
tasks=(walker-{walk,stand} cartpole-{swingup,balance} ball_in_cup-catch finger-{spin,turn_easy} cheetah-run)
suites=(clean dmcgb_distracting:{0.025,0.05,0.1,0.15,0.2,0.3,0.4,0.5}) curve_suites=(clean)

method sac sac_dmc_baselines.py --algo sac --preset ear
for algo in dr pad soda svea vai; do
    method $algo sac_dmc_baselines.py --algo $algo
done
method ear sac_dmc_ear.py

run_grid --sweeps
