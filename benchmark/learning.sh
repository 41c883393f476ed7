#!/usr/bin/env bash
# In neither paper: does each algorithm learn? One short run of each on the debugging seed, beside both floors.
source "$(dirname "$0")/grid.sh"
source "$(dirname "$0")/small.bash"

family=learning seeds=1 first_seed=101 episodes=50 idle=true

only_on starpilot train 40960
ppo=(--num-levels 4 --image-size 32 --num-envs 32 --num-steps 64 --gamma 0.99 --eval-every 0)
for algo in ppo rad mixstyle meta_drac; do
    method $algo ppo_procgen_baselines.py --algo $algo "${ppo[@]}"
done
method impoola ppo_procgen_baselines.py --encoder impoola "${ppo[@]}"

only_on starpilot train 81920
for algo in drac darl; do
    method $algo ppo_procgen_baselines.py --algo $algo "${ppo[@]}"
done
method ucb_drac ppo_procgen_baselines.py --algo ucb_drac "${ppo[@]}" --ucb-coef 5 # with 0.1 it never tries a second one
method sar_ppo ppo_procgen_sar.py "${ppo[@]}"
method sar_no_divergence ppo_procgen_sar.py "${ppo[@]}" --adv-coef 0
method sar_no_value ppo_procgen_sar.py "${ppo[@]}" --value-sim-coef 0

only_on cartpole-balance clean 10000
for algo in sac drq; do
    method $algo sac_dmc_baselines.py --algo $algo "${small[@]}"
done
method svea sac_dmc_baselines.py --algo svea "${small[@]}" --strong-augmentation overlay
method sar sac_dmc_sar.py "${small[@]}"
method ear "${small_ear[@]}" "${small[@]}"

only_on cartpole-balance clean 8000
method recipe "${small_recipe[@]}" "${small[@]}" "${frozen[@]}"

only_on cartpole-balance clean 4000
for algo in dr curl sada; do
    method $algo sac_dmc_baselines.py --algo $algo "${small[@]}"
done
method pad sac_dmc_baselines.py --algo pad "${small[@]}" --adapt-batch-size 8
method soda sac_dmc_baselines.py --algo soda "${small[@]}" --aux-batch-size 32
method madi sac_dmc_baselines.py --algo madi "${small[@]}" --mask-filters 4
method vai sac_dmc_baselines.py --algo vai "${small[@]}" \
    --vai-frames 1000 --keypoint-updates 900 --mask-updates 400 --vai-batch-size 8 \
    --num-keypoints 24 --mask-threshold 0.2

only_on DrawerOpen Grid 4000
method drq_drawer sac_dmc_baselines.py --algo drq "${small[@]}" \
    --min-reward 0 --episode-length 0 --action-repeat 2 --frame-stack 1 --gamma 0.7 --init-alpha 5 --learning-starts 1000

full_name() {
    if [[ $1 == Drawer* ]]; then echo "benchmark.drawerworld:$1-${2:-Grid}-v0"; else echo "${2:-$1}"; fi
}

run_grid --each-run
