"""A posterior of chosen draws, with no inference to blur a comparison."""

import numpy as np

import bayesuq as bq


class Fixed(bq.Method):
    """Gives `positions`, (draws, size); or zeros, but for the sites that are named."""

    _can_be_ok = False

    def __init__(self, positions=None, sites=None, num_draws=1, anchors=None, anchor_index=None):
        self.positions, self.sites, self.num_draws = positions, sites or {}, num_draws
        self.linearisation = {"anchors": anchors, "anchor_index": anchor_index}

    def run(self, problem, key):
        positions = np.zeros((self.num_draws, problem.size))
        if self.positions is not None:
            positions = np.reshape(self.positions, (-1, problem.size))
        for name, value in self.sites.items():
            block = problem.layout[name]
            width = min(np.size(value), block.stop - block.start)
            positions[:, block.start : block.stop] = np.reshape(value, (-1, width))
        return bq.Approximation(positions[None], **self.linearisation)


def fixed(model, data, rows=None, num_draws=1, **unconstrained):
    return bq.fit(model, data, Fixed(sites=unconstrained, num_draws=num_draws), rows=rows)
