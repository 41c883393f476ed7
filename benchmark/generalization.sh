#!/usr/bin/env bash
# In neither paper: do SAR and EAR generalize, at a size that two CPU cores train in a few hours?
# All methods have the same small network. docs/results.md says how the settings were chosen.
source "$(dirname "$0")/grid.sh"
source "$(dirname "$0")/small.bash"

family=small_control seeds=5 steps=8000 episodes=20 idle=true evaluate_flags=(--cost)
tasks=(cartpole-balance)
suites=(clean color_hard video_easy video_hard moderate hard {rotate,shift}_{easy,hard}) curve_suites=(clean)
flags=("${small[@]}" "${frozen[@]}")

method sac sac_dmc_baselines.py --algo sac
method drq sac_dmc_baselines.py --algo drq
method svea sac_dmc_baselines.py --algo svea --strong-augmentation overlay
method sada sac_dmc_baselines.py --algo sada
method madi sac_dmc_baselines.py --algo madi --mask-filters 4
method sar sac_dmc_sar.py
method ear_no_losses "${small_ear[@]}" "${no_losses[@]}"
method ear "${small_ear[@]}"
method recipe "${small_recipe[@]}"

run_grid --leaderboard
