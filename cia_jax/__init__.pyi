from .model.mdp import MDP as MDP
