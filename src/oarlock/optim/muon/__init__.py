"""The Muon optimizer, on any parallel layout.

`optimizer` has the update rule, `selection` chooses the parameters that Muon updates, and
`distribution` divides the matrices among the ranks.
"""
