#!/usr/bin/env bash
# SAR Table 1, with the learning curves of Fig. 3 and S3: eight methods on eight Procgen games.
source "$(dirname "$0")/grid.sh"

family=procgen seeds=3 steps=100000000
tasks=(starpilot climber jumper ninja coinrun maze bigfish dodgeball)
suites=(test) curve_suites=(train test)

method ppo ppo_procgen_baselines.py --algo ppo
method rad_translate ppo_procgen_baselines.py --algo rad --augmentation translate
method rad_color ppo_procgen_baselines.py --algo rad --augmentation color_cutout
for algo in ucb_drac meta_drac mixstyle darl; do
    method $algo ppo_procgen_baselines.py --algo $algo
done
method sar ppo_procgen_sar.py

run_grid --paper sar_table1 --curves --smoothing 0.95
