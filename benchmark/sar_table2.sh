#!/usr/bin/env bash
# SAR Table 2, with the learning curves of Fig. S4: five methods on the Distracting Control Suite.
source "$(dirname "$0")/grid.sh"

family=sar_control seeds=3 steps=500000 flags=(--preset sar)
tasks=(walker-walk cartpole-balance reacher-easy cheetah-run)
suites=(clean moderate hard) curve_suites=(clean)

for algo in sac curl drq pad; do
    method $algo sac_dmc_baselines.py --algo $algo
done
method sar sac_dmc_sar.py

run_grid --paper sar_table2 --curves --smoothing 0.6
