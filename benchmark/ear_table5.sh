#!/usr/bin/env bash
# EAR Table 5: every subset of the three losses, under random colours. It shares runs with Table 2.
# The paper's row without losses is plain SAC; `ear_no_losses` keeps EAR's block and augmentations.
# Every row from `ear_inverse` on has the default's inverse-dynamics loss, so that neighbours differ in one term.
source "$(dirname "$0")/grid.sh"

family=ear_control seeds=5 steps=500000 flags=(--preset ear)
tasks=(walker-walk cartpole-swingup ball_in_cup-catch finger-spin cheetah-run)
suites=(color_hard) curve_suites=(clean)

method sac sac_dmc_baselines.py --algo sac
method ear_no_losses sac_dmc_ear.py --sep-coef 0 --recon-coef 0 --ess-coef 0
method ear_inverse sac_dmc_ear.py --sep-coef 0 --recon-coef 0 --ess-coef 0 --inverse-coef 1
method ear_sep sac_dmc_ear.py --recon-coef 0 --ess-coef 0
method ear_recon sac_dmc_ear.py --sep-coef 0 --ess-coef 0
method ear_ess sac_dmc_ear.py --sep-coef 0 --recon-coef 0
method ear_sep_recon sac_dmc_ear.py --ess-coef 0
method ear_recon_ess sac_dmc_ear.py --sep-coef 0
method ear_sep_ess sac_dmc_ear.py --recon-coef 0
method ear sac_dmc_ear.py
method ear_as_printed sac_dmc_ear.py --variant paper # no inverse dynamics, and Eq. 3 as in the paper

run_grid --paper ear_table5
