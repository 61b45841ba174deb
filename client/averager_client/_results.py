"""Pickles that the first release made of a `RoundResult` name this module."""

from averager_client._rounds.results import RoundResult as RoundResult
