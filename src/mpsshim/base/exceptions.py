"""What mpsshim raises and warns with."""


class PrecisionWarning(UserWarning):
    """Narrowing damaged values: they became infinite or zero, or distinct whole numbers met."""


class StrictError(RuntimeError):
    """Something happened that `MPSSHIM_STRICT` forbids."""
