"""Python runs this as it starts, so each process that a test starts has the pretend GPU too."""

import pretend_gpu

pretend_gpu.load_with_torch()
