"""The settings that say what is recorded of a run."""

from oarlock.settings.section import Count, Section


class Log(Section):
    every: Count = 10
    """Steps between training records."""


class Profile(Section):
    pass
