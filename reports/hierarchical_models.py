"""The benchmarks' ten centred hierarchies, for the study of failures."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.hierarchies import election, irt, radon, schools, volatility  # noqa: F401
from benchmarks.mixed import insteval, sids, sleepstudy, trend, verbagg  # noqa: F401
