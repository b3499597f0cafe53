"""`oarlock check`: tests whether a layout gives the same result as one process, and if not, why.

It trains a few steps twice, in fp64 on the CPU: once on the layout, and once in one process as the
*reference*. Each such run is a *trial* (`trial`). It compares their weights, samples, losses and
gradients (`comparison`), and then resumes each from the other's checkpoint. If something differs,
`diagnosis` finds the module where the two first part, from the activations that they recorded
(`activations`). `verdict` is the place to start reading.
"""
