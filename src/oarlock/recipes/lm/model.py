from oarlock.text import Decoder

__all__ = ["Decoder"]
