"""Every name that labkit takes from outside numba's documented interface. Tests pin them."""
