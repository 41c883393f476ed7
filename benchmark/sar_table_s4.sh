#!/usr/bin/env bash
# SAR Table S4: the adversarial branch from the start, or after a warm-up. It shares runs with Table 2.
source "$(dirname "$0")/grid.sh"

family=sar_control seeds=3 steps=500000 flags=(--preset sar)
tasks=(walker-walk cartpole-balance reacher-easy cheetah-run)
suites=(clean moderate hard) curve_suites=(clean)

method sar sac_dmc_sar.py
method sar_after_300k sac_dmc_sar.py --adv-start-step "$(size 300000 16)"

run_grid --paper sar_table_s4
