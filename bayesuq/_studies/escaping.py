"""The former name of `markup`."""

from bayesuq._studies.markup import for_spreadsheets as for_spreadsheets
