"""Where is this car going? Goal inference on the Borlänge trips.

    JAX_ENABLE_X64=1 python borlange_goals.py FOLDER

The folder is the one that borlange.py reads. Each destination is a plan under the published route
choice weights. The first link of a trip is given, and all destinations are equally likely.
"""

import sys

import numpy as np
import pandas as pd
from borlange import FEATURES, load

import cia_jax as cia

WEIGHTS = dict(zip(FEATURES, [-2.494, -0.933, -0.411, -4.459], strict=True))
SHARES = (0.25, 0.5, 0.75)


def padded_trips(demos):
    """The links of each trip, padded with −1, and its destination."""
    rows = pd.DataFrame({"trip": demos.episode, "step": demos.step, "link": demos.state})
    ends = rows.assign(step=demos.step + (demos.action >= 0), link=demos.stop)[demos.stop >= 0]
    rows = pd.concat([rows[demos.action >= 0], ends])
    links = rows.pivot(index="trip", columns="step", values="link").fillna(-1).to_numpy(int)
    return links, pd.Series(demos.task).groupby(demos.episode).first().to_numpy()


def chance_in_top(scores, truth, top):
    """For each row, the chance that the true column is in the top few, with ties drawn by lot."""
    own = np.take_along_axis(scores, truth[:, None], 1)
    tied = np.isclose(scores, own, rtol=0, atol=1e-6)
    better = ((scores > own) & ~tied).sum(1)
    return np.clip((top - better) / tied.sum(1), 0, 1)


def rates(folder, group=229):
    """How often the destination is first, and in the top five, after each share of the turns."""
    batch, demos = load(folder)
    plan = cia.solve(batch.weighted(WEIGHTS), discount=1)
    links, truth = padded_trips(demos)
    turns_seen = np.outer((links >= 0).sum(1) - 1, SHARES).astype(int)
    scores = []
    # All trips at once would hold gigabytes of posteriors, of which three a trip are needed.
    for start in range(0, len(links), group):
        rows = slice(start, start + group)
        goals = cia.belief.infer_goal(plan, links[rows])
        scores.append(
            np.take_along_axis(np.asarray(goals.log_posterior), turns_seen[rows, :, None], 1)
        )
    by_share = np.concatenate(scores).swapaxes(0, 1)
    table = {
        f"top {top}": [chance_in_top(x, truth, top).mean() for x in by_share] for top in (1, 5)
    }
    return pd.DataFrame(table, pd.Index(SHARES, name="share of the trip"))


if __name__ == "__main__":
    print(rates(sys.argv[1]).to_string(float_format="{:.1%}".format))
