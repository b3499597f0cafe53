"""Tasks that fail on one rank."""

import os
import signal

from support.models import token_loss


def failing(output, batch, context, how: str):
    if context.step == 3 and os.environ["RANK"] == "1":
        if how == "raise":
            raise ZeroDivisionError("the user's own fault")
        if how == "exit":
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
    return token_loss(output, batch)
