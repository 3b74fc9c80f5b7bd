"""The former name of `schedule`."""

from bayesuq._studies.schedule import Cell as Cell
