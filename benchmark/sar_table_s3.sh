#!/usr/bin/env bash
# SAR Table S3: the adversarial branch from the start, or after a warm-up, on Procgen.
source "$(dirname "$0")/grid.sh"

family=procgen_50m seeds=3 steps=50000000
tasks=(starpilot climber jumper ninja coinrun maze bigfish dodgeball)
suites=(test) curve_suites=(train test)

method sar ppo_procgen_sar.py
method sar_after_10m ppo_procgen_sar.py --adv-start-step "$(size 10000000 64)"
method sar_after_25m ppo_procgen_sar.py --adv-start-step "$(size 25000000 64)"

run_grid --paper sar_table_s3 --reference sar --warm-ups
