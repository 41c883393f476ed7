#!/usr/bin/env bash
# In neither paper: thirteen control methods with EAR's network, ranked on the hard suites of three benchmarks.
# It shares runs with head_to_head.sh, less its reacher, for which the shift suites are not defined.
source "$(dirname "$0")/grid.sh"

family=ear_control seeds=5 steps=500000 flags=(--preset ear) idle=true evaluate_flags=(--cost)
tasks=(walker-walk cartpole-swingup ball_in_cup-catch finger-spin cheetah-run)
suites=(clean {color,video,rotate,shift}_{easy,hard} moderate hard) curve_suites=(clean)

for algo in sac dr curl drq pad soda svea sada madi; do
    method $algo sac_dmc_baselines.py --algo $algo
done
method vai_same_network sac_dmc_baselines.py --algo vai
method sar sac_dmc_sar.py
method ear sac_dmc_ear.py
method recipe sac_dmc_ear.py --recipe

run_grid --leaderboard
