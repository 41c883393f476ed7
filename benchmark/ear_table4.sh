#!/usr/bin/env bash
# EAR Table 4: success rates in DrawerWorld, trained on the Grid texture and tested on six others.
source "$(dirname "$0")/grid.sh"

family=drawerworld seeds=10 steps=500000 smoke_episode_length=3
tasks=(DrawerOpen DrawerClose)
suites=(Grid Black Blanket Fabric Metal Marble Wood) curve_suites=(Grid)

full_name() { echo "benchmark.drawerworld:$1-${2:-Grid}-v0"; }

method sac sac_dmc_baselines.py --algo sac --preset ear
method pad sac_dmc_baselines.py --algo pad
method vai sac_dmc_baselines.py --algo vai
method ear sac_dmc_ear.py

run_grid --paper ear_table4 --metric success
