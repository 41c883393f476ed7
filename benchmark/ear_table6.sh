#!/usr/bin/env bash
# EAR Table 6: the state shift on the unfactorized feature or on the agnostic one. It shares runs with Table 2.
source "$(dirname "$0")/grid.sh"

family=ear_control seeds=5 steps=500000 flags=(--preset ear)
tasks=(walker-walk cartpole-swingup ball_in_cup-catch finger-spin cheetah-run)
suites=(color_hard) curve_suites=(clean)

method ear_ess_on_base sac_dmc_ear.py --ess-on base
method ear sac_dmc_ear.py

run_grid --paper ear_table6
