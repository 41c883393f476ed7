#!/usr/bin/env bash
# SAR Table 3: parameters, training time and test time on Procgen.
# Twenty rollouts are enough to time. The runs go one at a time, and want an idle machine.
source "$(dirname "$0")/grid.sh"

family=procgen_cost seeds=1 steps=$((20 * 64 * 256)) episodes=10 workers=1 floor=false
tasks=(starpilot) suites=(test) curve_suites=(test)
flags=(--eval-every 0) evaluate_flags=(--cost)

method ppo ppo_procgen_baselines.py --algo ppo
method rad_color ppo_procgen_baselines.py --algo rad --augmentation color_cutout
for algo in ucb_drac mixstyle darl; do
    method $algo ppo_procgen_baselines.py --algo $algo
done
method sar ppo_procgen_sar.py

run_grid --paper sar_table3 --costs
