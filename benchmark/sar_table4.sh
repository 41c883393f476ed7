#!/usr/bin/env bash
# SAR Table 4: SAR without each of its terms, and with augmentation. It shares runs with Table 1.
source "$(dirname "$0")/grid.sh"

family=procgen seeds=3 steps=100000000
tasks=(starpilot) suites=(test) curve_suites=(train test)

method ppo ppo_procgen_baselines.py --algo ppo
method mixstyle ppo_procgen_baselines.py --algo mixstyle
method sar_no_adv ppo_procgen_sar.py --adv-coef 0
method sar_no_value ppo_procgen_sar.py --value-sim-coef 0
method sar ppo_procgen_sar.py
method sar_translate ppo_procgen_sar.py --augmentation translate
method sar_color ppo_procgen_sar.py --augmentation color_cutout

run_grid --paper sar_table4 --reference sar --curves --smoothing 0.98
