# The settings with which one CPU core learns cartpole-balance in minutes, for the three grids that need no GPU.
# They were chosen on seed 101, by scores on `clean` alone. docs/results.md describes the task.
small=(
    --min-reward 0.6 --episode-length 504 --action-repeat 12 --fast-render --image-size 48 --frame-stack 2
    --preset sar --num-convs 2 --num-filters 8 --feature-dim 32 --hidden-dim 128
    --batch-size 32 --learning-starts 300 --learning-rate 2e-3 --gamma 0.9 --tau 0.1 --encoder-tau 0.1
    --eval-every 2000 --eval-envs 1
)
small_ear=(sac_dmc_ear.py --variant paper --dropout 0 --augmentation shift)
small_recipe=(sac_dmc_ear.py --recipe --strong-augs none jitter overlay jitter_overlay rotate shift)
no_losses=(--sep-coef 0 --recon-coef 0 --ess-coef 0)
# What the generalization grid adds, chosen in the same way.
frozen=(--eval-every 0 --gamma 0.93 --init-alpha 0.5 --tau 0.2 --encoder-tau 0.2 --policy-frequency 1 --target-network-frequency 1)
