"""How much a guide steadies the sampled estimate of Z, on the 5 × 5 grid.

python smc_guide.py
"""

import jax
import numpy as np

import cia_jax as cia

RUNS, PARTICLES, HORIZON = 2000, 16, 20


def main():
    mdp = cia.examples.gridworld()
    simulator, start = cia.smc.tabular(mdp), int(mdp.initial.argmax())
    exact = cia.solve(mdp, horizon=HORIZON, backup="exact")
    guides = {
        "none": 0 * exact.value,
        "the soft backup's values": cia.solve(mdp, horizon=HORIZON, prior="uniform").value,
        "the exact backup's values": exact.value,
    }
    for name, table in guides.items():
        estimate = cia.smc.plan(
            jax.random.key(0),
            simulator.step,
            start,
            n_actions=mdp.n_actions,
            horizon=HORIZON,
            particles=PARTICLES,
            temperature=np.ones(RUNS),
            guide=lambda state, step, table=table: table[step, state],
        )
        ratio = np.exp(np.asarray(estimate.log_evidence - exact.log_evidence, float))
        print(
            f"{name}: estimate / Z has mean {ratio.mean():.3f} ± {ratio.std() / RUNS**0.5:.3f}"
            f" and variance {ratio.var():.2g}"
        )


if __name__ == "__main__":
    main()
