"""Shares the host's cores and devices among the checks that run side by side."""


class Resources:
    def __init__(self, host, jobs):
        """At most `jobs` processes are busy at a time, unless one check alone has more."""
        self._host = host
        self._jobs = jobs
        self._claims = {}

    def claim(self, check):
        """Returns the indices of the check's devices, or None if it has to wait for others."""
        if self._claims:
            if check.is_timed or any(other.is_timed for other in self._claims):
                return None
            if sum(other.processes for other in (check, *self._claims)) > self._jobs:
                return None
        usable = [index for index in range(self._host.devices) if self._has_room(index, check)]
        if len(usable) < check.devices:
            return None
        self._claims[check] = sorted(sorted(usable, key=self._load)[: check.devices])
        return self._claims[check]

    def release(self, check):
        del self._claims[check]

    def _users(self, index):
        return [check for check, indices in self._claims.items() if index in indices]

    def _load(self, index):
        return sum(check.processes for check in self._users(index))

    def _has_room(self, index, check):
        users = self._users(index)
        if not users:
            return True
        # A collective's kernel spins on its device until the other ranks' kernels get their turn.
        if any(each.devices > 1 for each in (check, *users)):
            return False
        return self._load(index) + check.processes <= self._host.processes_per_device
