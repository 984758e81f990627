"""Numbers that dynamax 1.0.3 and pymdp 1.0.5 gave, through benchmarks/peers_belief.py."""

from benchmarks.peers_belief import ours, problem
from tests.reference import close


def test_dynamax_and_pymdp_agree(x64):
    figures = ours(**problem(0, n_states=3, steps=6))
    close(figures["filtered"][3], [0.075800169927, 0.608434413870, 0.315765416202])
    close(figures["smoothed"][3], [0.069088804778, 0.723109471384, 0.207801723837])
    close(figures["log evidence"], -6.962724194095)
    close(figures["free energy"], [1.337267977787, 1.215734883378, 1.269678972888])
