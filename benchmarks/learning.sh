#!/usr/bin/env bash
# Learning results, from the shipped configs, on seeds that they were not tuned on.
#
#   benchmarks/learning.sh [TASK...]
#
# The runs stay in $LOGS, and the same command continues them after an interruption. $JOBS of them train at a time.
set -euo pipefail
cd "$(dirname "$0")/.."
PYTHON=${PYTHON:-.venv/bin/python}
LOGS=${LOGS:-logs/learning}
JOBS=${JOBS:-2}
export OMP_NUM_THREADS=1

sb3_ext() { "$PYTHON" -m sb3_ext "$@"; }

# train FOLDER FLAG...: seeds 1, 2 and 3, unless the flags name others.
train() {
  local folder=$LOGS/$1
  shift
  if [ -d "$folder" ]; then
    sb3_ext train --resume "$folder" --n-jobs "$JOBS" --verbose 0
  else
    sb3_ext train -f "$folder" --n-jobs "$JOBS" --verbose 0 --eval-freq -1 --seed 1 2 3 "$@"
  fi
}

# score FOLDER EPISODES [FLAG...]
score() { sb3_ext eval "$LOGS/$1" --episodes "$2" "${@:3}"; }

# chance EPISODES ENV...
chance() { "$PYTHON" benchmarks/chance.py --episodes "$@"; }

dual() {
  train dual --algo dual_ppo --env HalfCheetah-v5 mamujoco/HalfCheetah-2x3
  score dual 20
}

beside_stock() {
  for flags in "ours" "stock --stock"; do
    read -r name stock <<<"$flags"
    train "beside_stock/cartpole_$name" --env CartPole-v1 -n 61440 --seed 1 2 3 4 5 $stock
    train "beside_stock/pendulum_$name" --env Pendulum-v1 -n 102400 --seed 1 2 3 4 5 $stock
  done
  score beside_stock 20
}

team() {
  local name=$1
  shift
  train "teams/speaker/$name" --algo dual_ppo --env mpe2/simple_speaker_listener_v4 --label "$name" -params "$@"
  train "teams/cheetah/$name" --algo dual_ppo --env mamujoco/HalfCheetah-2x3 -n 3e5 --label "$name" -params "$@"
}

teams() {
  team independent central_critic:false
  team central_critic central_critic:true
  team happo central_critic:true sequential_updates:true
  score teams/speaker 200
  score teams/cheetah 20
}

scratch() {
  train scratch/helping --algo dual_ppo --env sb3_ext/ScratchAssist-v0
  train scratch/static --algo ppo --env sb3_ext/ScratchAssistStatic-v0
  train scratch/two_robots --algo dual_ppo --env sb3_ext/ScratchAssistTwoRobots-v0 --seed 1
  score scratch 100
  chance 100 sb3_ext/ScratchAssist{,Static,TwoRobots}-v0
}

dual_sac() {
  train dual_sac/cheetah --algo dual_sac --env mamujoco/HalfCheetah-2x3
  train dual_sac/scratch --algo dual_sac --env sb3_ext/ScratchAssist-v0
  score dual_sac/cheetah 20
  score dual_sac/scratch 100
}

population() {
  local people=(--algo dual_ppo --env sb3_ext/ScratchAssistPeople-v0) runs=$LOGS/population
  for person in 1 2 3 4 5 6; do
    train "population/pair_$person" "${people[@]}" --seed "$person" --env-kwargs "person:$person" --save-freq 50000
  done
  train population/robot "${people[@]}" --seed 7 -n 1e6 --pool human "$runs"/pair_[1-4]/*/*
  sb3_ext crossplay "$runs"/robot/*/* "$runs"/pair_[1-4]/*/* --with "$runs"/pair_[56]/*/* --episodes 100 \
    --draw success_rate -o "$runs/strangers.png"
}

# ASSISTIVE_PYTHON names an interpreter with Assistive Gym 1.0.
assistive_gym() {
  train assistive_gym --algo dual_sac --env assistive_gym/ScratchItchJacoHuman-v1 --seed 1 \
    --env-python "$ASSISTIVE_PYTHON" --env-workers 2
  score assistive_gym 50
}

memory() {
  train memory/cartpole/gru --env sb3_ext/CartPoleNoVel-v1 --label GRU
  train memory/cartpole/bf16 --env sb3_ext/CartPoleNoVel-v1 --label "GRU in bf16" --seed 1 -params precision:bf16
  train memory/cartpole/none --env sb3_ext/CartPoleNoVel-v1 --label "No memory" --seed 1 -params policy:MlpPolicy
  train memory/maze/gru --env MiniGrid-MemoryS7-v0 --label GRU --seed 4 5 6
  train memory/maze/none --env MiniGrid-MemoryS7-v0 --label "No memory" --seed 4 -params policy:MultiInputPolicy
  score memory/cartpole 20
  score memory/maze 200
}

pong() {
  local flags=(--algo ppo --env PongNoFrameskip-v4 --num-threads 1)
  train pong/ppo "${flags[@]}" --seed 7 8 9
  train pong/gru "${flags[@]}" --seed 1 --label GRU -conf ppo_recurrent.yml
  train pong/acktr --algo acktr --env PongNoFrameskip-v4 --num-threads 1 --seed 1
  score pong 20
}

acktr() {
  train acktr/most/both --algo acktr a2c --env CartPole-v1 Hopper-v5
  train acktr/most/cheetah --algo acktr --env HalfCheetah-v5 --seed 1 2 3 4 5
  train acktr/most/cheetah_a2c --algo a2c --env HalfCheetah-v5
  train acktr/most/team --algo dual_acktr --env mamujoco/HalfCheetah-2x3 --seed 1
  train acktr/most/acrobot --algo acktr --env Acrobot-v1 --seed 4 5 6
  train acktr/pendulum --algo acktr a2c --env Pendulum-v1
  score acktr/most 20
  score acktr/pendulum 100
}

imitate() {
  local env=$1 episodes=$2
  local demonstrations=$LOGS/gail/$env.npz
  train "gail/$env/expert" --algo ppo --env "$env" --seed 1
  [ -e "$demonstrations" ] || sb3_ext record "$LOGS/gail/$env/expert/ppo/${env}_1" --episodes 10 -o "$demonstrations"
  train "gail/$env/imitator" --algo gail --env "$env" -params "demonstrations:$demonstrations"
  score "gail/$env" "$episodes"
  "$PYTHON" benchmarks/cloning.py "$env" "$demonstrations" --episodes "$episodes"
  chance "$episodes" "$env"
}

gail() {
  imitate CartPole-v1 20
  imitate Pendulum-v1 100
  imitate HalfCheetah-v5 20
}

gac() {
  train gac --algo gac --env Pendulum-v1
  score gac 100
}

# This chose GAC's default kernel, and so it runs on a tuning seed. Each kernel has its own band of alpha.
kernels() {
  for kernel in energy gaussian mean_action; do
    local flags=(--algo gac --seed 100 --label "$kernel" -params "kernel:$kernel" alpha_min:None alpha_max:None)
    train "kernels/pendulum_$kernel" --env Pendulum-v1 -n 6000 "${flags[@]}"
    train "kernels/cheetah_$kernel" --env HalfCheetah-v5 -conf benchmarks/gac_kernels.yml "${flags[@]}"
  done
  score kernels 20
}

# It needs the extras `myo` and `l2m`, and so runs only when it is named.
muscles() {
  train muscles/myo/sac --algo sac --env myoLegWalk-v0 --seed 1
  train muscles/myo/gac --algo gac --env myoLegWalk-v0 --seed 2
  train muscles/l2m --algo sac --env L2M2019-v0 --seed 2
  score muscles/myo 20
  score muscles/myo 20 --env-kwargs reset_type:random
  score muscles/l2m 20 --env-kwargs integrator_accuracy:5e-5
  chance 20 myoLegWalk-v0
  chance 5 L2M2019-v0
}

pendulum() {
  train pendulum --algo sac td3 tqc ddpg --env Pendulum-v1
  score pendulum 100
}

dqn() {
  train dqn/dqn --algo dqn --env CartPole-v1 Acrobot-v1 MountainCar-v0
  train dqn/swingup --algo ddpg --env dm_control/cartpole-swingup-v0
  train dqn/running --algo ddpg --env dm_control/cheetah-run-v0 --seed 1
  score dqn 20
}

fetch() {
  local flags=(--algo option_a3c --seed 4 5 6)
  train fetch/dense "${flags[@]}" --env FetchPickAndPlace-v4 FetchPickAndPlaceRotated-v0
  train fetch/sparse "${flags[@]}" --env FetchPickAndPlace-v4 --label "sparse reward" -params controller_reward:sparse
  train fetch/no_yaw "${flags[@]}" --env FetchPickAndPlaceRotated-v0 --seed 4 --label "no yaw" --env-kwargs yaw_control:false
  train fetch/skills "${flags[@]}" --env FetchPush-v4 PandaPickAndPlace-v3
  train fetch/workers "${flags[@]}" --env FetchPickAndPlace-v4 --seed 4 --label "two workers" -params n_workers:2
  score fetch 200
}

TASKS=(dual beside_stock teams scratch dual_sac population memory pong acktr gail gac kernels pendulum dqn fetch)
OUTSIDE=(muscles assistive_gym) # These need simulators that `make install` does not bring.
(($#)) || set -- "${TASKS[@]}"
for task in "$@"; do
  [[ " ${TASKS[*]} ${OUTSIDE[*]} " == *" $task "* ]] || { echo "There is no task $task. Choose from: ${TASKS[*]} ${OUTSIDE[*]}" >&2; exit 2; }
done
for task in "$@"; do
  "$task"
done
