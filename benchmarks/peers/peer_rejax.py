"""rejax's PPO on one of our CartPole configs. It compiles gymnax's CartPole into its training.

In the peers' environment: peer_rejax.py CONFIG_JSON. Prints one JSON object. rejax has no
schedules, so its learning rate and its clipping stay at their first values.
"""

import json
import sys
import time
from typing import Any

import jax
import rejax


def build(config: dict[str, Any]) -> Any:
    """rejax's PPO with the networks, steps, epochs and minibatches of `config`."""
    rollout = config["rollout"]
    algorithm = config["algorithm"]
    batch_steps = rollout["envs"] * rollout["steps"]
    total_steps = config["iterations"] * batch_steps
    return rejax.PPO.create(
        env=config["env"]["id"],
        agent_kwargs={
            "hidden_layer_sizes": config["model"]["hidden"],
            "activation": config["model"]["activation"],
        },
        num_envs=rollout["envs"],
        num_steps=rollout["steps"],
        num_epochs=algorithm["epochs"],
        num_minibatches=batch_steps // algorithm["minibatch_size"],
        learning_rate=algorithm["learning_rate"],
        max_grad_norm=algorithm["max_grad_norm"],
        gamma=algorithm["gamma"],
        gae_lambda=algorithm["gae_lambda"],
        clip_eps=algorithm["clip_low"],
        ent_coef=algorithm["entropy_coef"],
        total_timesteps=total_steps,
        eval_freq=total_steps,
        skip_initial_evaluation=True,
    )


def main() -> None:
    """Compile, train and evaluate. Only the training is in `train_seconds`."""
    config = json.loads(sys.argv[1])
    ppo = build(config)
    without_evaluation = ppo.replace(eval_callback=lambda *arguments: ())
    key = jax.random.PRNGKey(config["seed"])
    train = jax.jit(without_evaluation.train).lower(key).compile()

    started = time.perf_counter()
    state, _ = jax.block_until_ready(train(key))
    seconds = time.perf_counter() - started

    _, returns = ppo.eval_callback(ppo, state, key)
    facts = {
        "env_steps": int(state.global_step),
        "train_seconds": seconds,
        "eval_return": float(returns.mean()),
    }
    print(json.dumps(facts))


if __name__ == "__main__":
    main()
