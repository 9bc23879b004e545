"""Whether a trained module found a signal, and whether new donors resemble those who trained it."""
