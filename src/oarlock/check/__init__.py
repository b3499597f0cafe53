"""`oarlock check`: tests whether a layout gives the same result as one process, and if not, why.

It trains a few steps twice, in fp64 on the CPU: once on the layout, and once in one process as the
*reference*. Each such run is a *trial* (`trial`). It compares the two trials' weights, samples,
losses and gradients (`comparison`), and then resumes each trial from the other's checkpoint. If
something differs, `diagnosis` finds the first module in which the trials diverge, from the
activations that they recorded (`activations`). Start reading at `verdict`.
"""
