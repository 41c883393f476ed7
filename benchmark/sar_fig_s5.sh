#!/usr/bin/env bash
# SAR Fig. S5: the agents of Table 2 under growing distraction.
source "$(dirname "$0")/grid.sh"

family=sar_control seeds=3 steps=500000 flags=(--preset sar)
tasks=(walker-walk cartpole-balance reacher-easy cheetah-run)
suites=(clean distracting:{0.1,0.2,0.3,0.4,0.5}) curve_suites=(clean)

for algo in sac curl drq pad; do
    method $algo sac_dmc_baselines.py --algo $algo
done
method sar sac_dmc_sar.py

run_grid --sweeps
