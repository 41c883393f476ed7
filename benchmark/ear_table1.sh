#!/usr/bin/env bash
# EAR Table 1: parameters and time per test episode. The paper names no task; its counts fit cartpole.
# Neither figure depends on training, so the runs are short. They go one at a time, and want an idle machine.
source "$(dirname "$0")/grid.sh"

family=ear_cost seeds=1 steps=2000 episodes=10 workers=1 floor=false
tasks=(cartpole-swingup) suites=(clean) curve_suites=(clean)
flags=(--eval-every 0) evaluate_flags=(--cost)

method ear sac_dmc_ear.py
method vai sac_dmc_baselines.py --algo vai --keypoint-updates 10 --mask-updates 10
for algo in sac pad curl; do
    method $algo sac_dmc_baselines.py --algo $algo --preset ear
done

run_grid --paper ear_table1 --costs
