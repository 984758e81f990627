"""Properties that hold for every model, checked on seeded batches."""

import numpy as np

import cia_jax as cia
from tests.reference import close

TEMPERATURES = np.array([0, 0.05, 1, 20], np.float32)[:, None]
MODELS = cia.examples.random_mdp(6, 3, batch=32)


def values(mdp, backup):
    return np.asarray(
        cia.solve(mdp, temperature=TEMPERATURES, horizon=8, backup=backup, prior="counting").value
    )


def test_the_backups_agree_on_deterministic_dynamics():
    certain = np.eye(6)[np.asarray(MODELS.probability).argmax(-1)]
    mdp = cia.MDP.from_dense(certain, MODELS.reward)
    close(values(mdp, "soft"), values(mdp, "exact"), np.float32)


def test_the_exact_backup_is_the_more_hopeful():
    assert (values(MODELS, "soft") <= values(MODELS, "exact") + 1e-4).all()


def test_soft_values_lie_within_the_entropy_of_hard_ones():
    soft = values(MODELS, "soft")
    bonus, most = (
        soft - soft[0],
        TEMPERATURES[..., None, None] * np.log(3) * np.arange(8, -1, -1)[:, None],
    )
    assert (bonus >= -1e-5).all() and (bonus <= most + 1e-4).all()
