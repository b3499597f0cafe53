"""The settings for data that other machines load."""

from oarlock.settings.section import Section


class Readers(Section):
    pass
