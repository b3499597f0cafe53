"""Tasks that say what to predict."""

import os
import signal

from oarlock.inference import prediction_file
from support.models import squared_error


class Described:
    """With `OARLOCK_DIE_AT` set, its rank is killed at that sample."""

    def __call__(self, output, batch):
        return squared_error(output, batch)

    def predict(self, output, batch, context):
        prediction_file._MAX_BUFFER_SECONDS = 0
        positions = context.positions.tolist()
        if int(os.environ.get("OARLOCK_DIE_AT", -1)) in positions:
            os.kill(os.getpid(), signal.SIGKILL)
        return {
            "point": output,
            "noise": context.rand(),
            "text": [f'=n{n}, "é"\n' for n in positions],
            "ragged": [list(range(n // 8)) for n in positions],
        }


class Repeating(Described):
    """Calls the model more often for later samples, as decoding until an end does."""

    def predict(self, model, batch):
        times = (batch[0][:, 0] * 64).round().long() // 4
        outputs = [model(batch[0] * n) for n in range(int(times.max()))]
        return [outputs[n - 1][row] if n else None for row, n in enumerate(times.tolist())]
