from oarlock.text import NextToken

__all__ = ["NextToken"]
