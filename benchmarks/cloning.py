"""What behaviour cloning scores with the network that GAIL's config builds, on seeds 1, 2 and 3."""

import argparse

from sb3_ext import clone_behaviour, evaluate, make_model

EVAL_SEED = 1_000_000  # That of `sb3-ext eval`.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env")
    parser.add_argument("demonstrations")
    parser.add_argument("--episodes", type=int, default=20)
    args = parser.parse_args()
    for seed in (1, 2, 3):
        model = make_model("gail", args.env, seed=seed, demonstrations=args.demonstrations)
        clone_behaviour(model, args.demonstrations)
        score = evaluate(model, args.env, args.episodes, seed=EVAL_SEED).mean_reward
        print(f"Cloning on {args.env} with seed {seed} scores {score:,.1f}", flush=True)


if __name__ == "__main__":
    main()
