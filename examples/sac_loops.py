"""SAC in its two usual loops, from our callbacks. Run it again to resume. Usage: sac_loops.py [STEPS]"""

import sys
from pathlib import Path

from sb3_ext import SAC, CheckpointCallback, EvalCallback, PhaseTimerCallback, evaluate, make_vec_env, resume

ENV_ID, EPISODE, EPOCH = "Pendulum-v1", 200, 1000
steps = int(sys.argv[1]) if len(sys.argv) > 1 else 20_000
loops = {
    # A save every 100 episodes, and a log row after each.
    "episodes": [CheckpointCallback(100 * EPISODE, "sac/episodes", save_replay_buffer=True)],
    # After each epoch, an evaluation on a copy of the env, and a snapshot.
    "epochs": [
        CheckpointCallback(EPOCH, "sac/epochs", save_replay_buffer=True, keep_last=2),
        EvalCallback(ENV_ID, eval_freq=EPOCH, log_path="sac/epochs", verbose=0),
    ],
}
for name, callbacks in loops.items():
    env, timer = make_vec_env(ENV_ID), PhaseTimerCallback()
    if any(Path("sac", name).glob("rl_model_*.zip")):
        model = resume(Path("sac", name), env, [*callbacks, timer])
    else:
        # Random actions until learning_starts, and then gradient_steps updates after every step.
        model = SAC("MlpPolicy", env, 1e-3, buffer_size=steps, learning_starts=2000, gradient_steps=1, seed=0)
        model.learn(steps, [*callbacks, timer], log_interval=1 if name == "episodes" else EPOCH // EPISODE)
    seconds = ", ".join(f"{phase} {value:.1f} s" for phase, value in timer.seconds.items())
    print(f"By {name}: mean return {evaluate(model, ENV_ID, seed=1).mean_reward:.0f}; {seconds}")
