"""Loaders for the public data that benchmarks/datasets.py describes."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks import datasets, hierarchies, mixed, posteriors


def uci(split, name):
    """A standard split, standardised by its training rows."""
    train, test = datasets.uci_split(name, split)

    # The model would do this itself, but then every split would compile a program of its own.
    def standardised(rows):
        return {key: (rows[key] - train[key].mean(axis=0)) / train[key].std(axis=0) for key in rows}

    return {
        "train": standardised(train),
        "test": standardised(test),
        "target_scale": train["y"].std(),
    }


def posterior(split, name):
    """A posteriordb posterior with Stan's reference draws. It has no test rows."""
    return {"train": posteriors.load(name)[1], "reference": posteriors.reference(name)}


def hierarchy(split, name):
    """A centred hierarchy's data. It has no test rows, and no stored draws."""
    return {"train": (hierarchies if name in hierarchies.HIERARCHIES else mixed).load(name)[1]}
