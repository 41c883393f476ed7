# shellcheck shell=bash
# What every grid shares. A grid sources this file, sets the variables below, names its methods
# with `method`, and ends with `run_grid`. docs/reproducing.md has an example.
set -eo pipefail

family=             # the folder of its runs; in a family, one method name means one set of flags
tasks=()            # values of --env-id
suites=()           # where each finished run is tested
curve_suites=()     # where it is also tested during training
seeds=3             # how many
first_seed=1
steps=500000        # agent steps
episodes=100        # per suite and run, at the end
flags=()            # for every training command
evaluate_flags=()   # for every benchmark.evaluate command
floor=true          # also measure a random policy on each task
idle=false          # and one that does nothing
workers=            # runs at once; by default the launcher decides

usage() {
    sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"
    cat <<END

usage: $0 [options] [-- flags for every training command]

  --dry-run          print the commands, one a line, and run nothing
  --smoke            a tiny but real run, through to the table, in folders of its own
  --report-only      rebuild the report from the runs that are there
  --tasks NAME...    these tasks instead
  --suites NAME...   these suites instead
  --methods NAME...  only these methods
  --seeds N          this many seeds instead
  --first-seed N     count them from this seed instead
  --steps N          agent steps instead
  --episodes N       test episodes instead
  --data-dir DIR     holds DAVIS/, video_easy/, video_hard/, places/, colors/ and drawerworld/
  --runs-dir DIR     where runs are kept (runs/grids in the checkout)
  --out DIR          where the report goes (reports/$(basename "$0" .sh) in the checkout)
  --workers N        runs at once
  --keep-replay      keep each finished run's replay/, so that it can be extended
  --slurm            submit a job array; --slurm-partition, --slurm-minutes and the other
                     --slurm-* options are listed by python -m benchmark.launch --help

PYTHON names the interpreter (python).
END
}

fail() {
    echo "error: $*" >&2
    exit 2
}

absolute() {
    case $1 in
        /*) echo "$1" ;;
        \~ | \~/*) echo "$HOME${1:1}" ;;
        *) echo "$PWD/$1" ;;
    esac
}

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
mode=run smoke=false python=${PYTHON:-python} runs_dir='' out='' data_dir=''
[[ $python != */* ]] || python=$(absolute "$python")
given_tasks=() given_suites=() given_methods=() given_seeds='' given_steps='' given_episodes='' given_workers=''
given_first_seed=''
launch_flags=() extra_flags=() method_names=() method_commands=()
declare -A method_is_ppo method_pins
pin=''
[[ $* != *$'\n'* ]] || fail "an argument holds a line break, but each command must fit on one line."
while (($#)); do
    option=$1 values=()
    shift
    [[ $option != -- ]] || { extra_flags=("$@") && break; }
    [[ $option != --*=* ]] || values=("${option#*=}") option=${option%%=*}
    while (($#)) && [[ $1 != --* ]]; do values+=("$1") && shift; done
    case $option:${#values[@]} in
        -h:* | --help:*) usage && exit ;;
        --dry-run:0) mode=dry ;;
        --report-only:0) mode=report ;;
        --smoke:0) smoke=true ;;
        --tasks:[1-9]*) given_tasks=("${values[@]}") ;;
        --suites:[1-9]*) given_suites=("${values[@]}") ;;
        --methods:[1-9]*) given_methods=("${values[@]}") ;;
        --seeds:1 | --first-seed:1 | --steps:1 | --episodes:1 | --workers:1)
            [[ ${values[0]} =~ ^[1-9][0-9_]*$ ]] || fail "$option needs a whole number above 0, not '${values[0]}'."
            option=${option#--}
            printf -v "given_${option/-/_}" %s "${values[0]//_/}"
            ;;
        --data-dir:1) data_dir=$(absolute "${values[0]}") ;;
        --runs-dir:1) runs_dir=$(absolute "${values[0]}") ;;
        --out:1) out=$(absolute "${values[0]}") ;;
        --slurm:0 | --slurm-* | --keep-replay:0) launch_flags+=("$option" "${values[@]}") ;;
        *) fail "cannot read '$option${values[*]:+ ${values[*]}}'. See --help; flags for the scripts go after --." ;;
    esac
done
[[ -z $data_dir || -d $data_dir ]] || fail "--data-dir $data_dir is not a folder."
textures=${data_dir:+$data_dir/drawerworld}
[[ -z $data_dir || $(ls "$data_dir") != drawerworld ]] || data_dir='' # nothing in it is for the scripts

# size FULL SMOKE: a value that must shrink in a smoke run.
size() {
    if $smoke; then echo "$2"; else echo "$1"; fi
}

# full_name TASK [SUITE]: what the scripts call a task, or a suite of it. A grid may redefine it.
full_name() {
    echo "${2:-$1}"
}

# Prints its arguments as one line of shell.
line() {
    local word words=() quote="'\\''"
    for word; do
        [[ $word =~ ^[A-Za-z0-9_./:=,+@-]+$ ]] || word="'${word//\'/$quote}'"
        words+=("$word")
    done
    printf '%s\n' "${words[*]}"
}

# only_on TASK SUITE STEPS: the methods that follow have just this task, this suite and this length.
only_on() {
    pin="$*" tasks+=("$1") suites+=("$2")
}

# method NAME SCRIPT [FLAG...]: one column of the table. SCRIPT is in the checkout, or a path from here.
method() {
    local script=$2
    [[ -f $checkout/$script ]] || script=$(absolute "$script")
    method_names+=("$1")
    method_pins[$1]=$pin
    method_commands+=("$(line "$script" "${@:3}")")
    [[ $script == /* ]] || script=$checkout/$script
    [[ -f $script ]] || fail "the method $1 needs $2, which is neither in the checkout nor in $PWD."
    if grep -q '^SCRIPT = .ppo_' "$script"; then method_is_ppo[$1]=true; else method_is_ppo[$1]=false; fi
}

# spellings NAME...: for each name, a line with what the usual spellings of that task have in common.
spellings() {
    "$(command -v "$python" || echo python3)" -I -S "$checkout/benchmark/names.py" "$@"
}

# The tasks, once each, spelled as the grid spells them if it has them.
distinct_tasks() {
    local i keys all=("${tasks[@]}" "$@") own=${#tasks[@]}
    local -A names=() seen=()
    mapfile -t keys < <(spellings "${all[@]}")
    ((${#keys[@]} == ${#all[@]})) || fail "cannot run $python. Activate the project's environment, or set PYTHON."
    tasks=()
    for i in "${!all[@]}"; do
        if ((i < own)); then
            names[_${keys[i]}]=${all[i]}
        elif [[ -z ${seen[_${keys[i]}]} ]]; then
            tasks+=("${names[_${keys[i]}]:-${all[i]}}") seen[_${keys[i]}]=1
        fi
    done
}

# The start of the names of a task's run folders. Runs under another spelling of it keep theirs.
folder_name() {
    local dir i keys name=${1//[\/:]/_} found=()
    for dir in "$runs_dir/$name"__*/ "$runs_dir"/*__*/; do
        [[ -d $dir ]] || continue
        dir=${dir%/} dir=${dir##*/}
        found+=("${dir%%__*}")
    done
    ((${#found[@]} == 0)) || mapfile -t keys < <(spellings "$1" "${found[@]}")
    for i in "${!found[@]}"; do
        [[ ${found[i]} != "$name" && ${keys[i + 1]} != "${keys[0]}" ]] || { echo "${found[i]}" && return; }
    done
    echo "$name"
}

# smoke_flags COMMAND NAME: the flags that make a method's run tiny. It compiles where a real run would.
smoke_flags() {
    if ${method_is_ppo[$2]}; then
        echo --num-envs 4 --num-steps 8 --num-minibatches 2 --update-epochs 1
    else
        echo --image-size 24 --num-convs 2 --hidden-dim 32 --batch-size 8 --learning-starts 10 \
            --buffer-size 100 --episode-length "${smoke_episode_length:-40}" --fast-render
    fi
    case $1 in
        *"--algo vai"*) echo --keypoint-updates 2 --mask-updates 2 --vai-frames 24 --vai-batch-size 4 ;;
        *"--algo soda"*) echo --aux-batch-size 8 ;;
        *"--algo pad"*) echo --adapt-batch-size 4 ;;
    esac
    echo --eval-every $((steps / 2))
}

# Lays the command line over the grid's own settings.
settle() {
    if $smoke; then
        seeds=1 episodes=2 steps=24
        if ${method_is_ppo[${method_names[0]}]}; then steps=128; fi
    fi
    if ((${#given_tasks[@]})); then
        distinct_tasks "${given_tasks[@]}"
    elif $smoke && [[ -z $pin ]]; then
        tasks=("${tasks[0]}")
    else
        distinct_tasks "${tasks[@]}"
    fi
    ((${#given_suites[@]} == 0)) || suites=("${given_suites[@]}")
    seeds=${given_seeds:-$seeds} steps=${given_steps:-$steps} episodes=${given_episodes:-$episodes}
    first_seed=${given_first_seed:-$first_seed} workers=${given_workers:-$workers}
    runs_dir=${runs_dir:-runs/grids}
    runs_dir=${runs_dir%/}/$(size "" smoke/)$family
    out=${out:-reports/$(size "" smoke/)$(basename "$0" .sh)}
    ((${#given_methods[@]})) || given_methods=("${method_names[@]}")
    local name
    for name in "${given_methods[@]}"; do
        command_of "$name" >/dev/null || fail "no method '$name' in this grid. It has: ${method_names[*]}."
    done
}

command_of() {
    local i
    for i in "${!method_names[@]}"; do
        [[ ${method_names[i]} != "$1" ]] || { echo "${method_commands[i]}" && return; }
    done
    return 1
}

# Two commands for each run: one trains it, and one tests it on whichever suites it still lacks.
commands() {
    local task name seed suite env_id script train dir tested watched data random folder own length
    for task in "${tasks[@]}"; do
        env_id=$(full_name "$task") folder=$(folder_name "$task") tested=() watched=() random=()
        for suite in "${suites[@]}"; do tested+=("$(full_name "$task" "$suite")"); done
        for suite in "${curve_suites[@]}"; do watched+=("$(full_name "$task" "$suite")"); done
        if $floor; then random=(--random); fi
        if $idle; then random+=(--idle); fi
        for name in "${given_methods[@]}"; do
            script=$(command_of "$name") data=() length=$steps
            if read -ra own <<<"${method_pins[$name]}" && ((${#own[@]})); then
                [[ ${own[0]} == "$task" ]] || continue
                watched=("$(full_name "$task" "${own[1]}")") length=${given_steps:-$(size "${own[2]}" 24)}
                ((${#given_suites[@]})) || tested=("${watched[@]}")
            fi
            [[ -z $data_dir || ${method_is_ppo[$name]} == true ]] || data=(--data-dir "$data_dir")
            train="$(line "$python") $script $(line "${flags[@]}" --env-id "$env_id" --exp-name "$name" \
                --total-timesteps "$length" --eval-episodes "$episodes" --eval-suites "${watched[@]}" "${data[@]}")"
            if $smoke; then train+=" $(smoke_flags "$script" "$name" | xargs)"; fi
            for ((seed = first_seed; seed < first_seed + seeds; seed++)); do
                dir=$runs_dir/${folder}__${name}__$seed
                printf '%s ' "$train" && line --seed "$seed" --run-dir "$dir" "${extra_flags[@]}"
                line "$python" -m benchmark.evaluate --run-dir "$dir" --suites "${tested[@]}" \
                    --episodes "$episodes" "${data[@]}" "${evaluate_flags[@]}" "${random[@]}"
                random=()
            done
        done
    done
}

# run_grid [FLAG...]: trains, tests and reports. The flags go to benchmark.report.
run_grid() {
    settle
    cd "$checkout"
    local status=0 report=("$python" -m benchmark.report "$runs_dir" --out "$out" --methods "${given_methods[@]}")
    report+=(--tasks "${tasks[@]}" --suites "${suites[@]}")
    report+=(--first-seed "$first_seed" --seeds $((first_seed + seeds - 1)) "$@")
    if $smoke; then
        report+=(--note "A smoke run with tiny settings: its numbers mean nothing.")
    elif ((${#extra_flags[@]})); then
        report+=(--note "Trained with extra flags: ${extra_flags[*]}")
    fi
    if [[ -d $textures && $(full_name "${tasks[0]}") == *drawerworld* ]]; then
        export DRAWERWORLD_TEXTURES=$textures
        [[ $mode != dry ]] || line export "DRAWERWORLD_TEXTURES=$DRAWERWORLD_TEXTURES"
    fi
    [[ $mode != dry ]] || { commands && line "${report[@]}" && return; }
    command -v "$python" >/dev/null || fail "cannot find $python. Activate the project's environment, or set PYTHON."
    if [[ $mode == run ]]; then
        "$python" -m benchmark.launch ${workers:+--workers "$workers"} "${launch_flags[@]}" < <(commands) || status=$?
        ((status == 0 || status == 3)) || return "$status" # 3: some runs failed, and the others still make a table
    fi
    "${report[@]}" || return $((status ? status : $?)) # with no run to report, their failure is still the cause
    return "$status"
}
