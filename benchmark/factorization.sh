#!/usr/bin/env bash
# In neither paper: short runs of EAR with one change each, for benchmark.factorization to measure.
source "$(dirname "$0")/grid.sh"
source "$(dirname "$0")/small.bash"

family=factorization seeds=1 first_seed=101 steps=2000 episodes=10
tasks=(cartpole-balance)
suites=(clean) curve_suites=(clean)
flags=("${small[@]}")

method ear "${small_ear[@]}"
method no_losses "${small_ear[@]}" "${no_losses[@]}"
method dropout sac_dmc_ear.py --variant paper --augmentation shift
method separation "${small_ear[@]}" --sep-coef 1
method consistency "${small_ear[@]}" --consistency-coef 0.1
method residual "${small_ear[@]}" --residual-block
method strong_consistency "${small_ear[@]}" --consistency-coef 10

run_grid
