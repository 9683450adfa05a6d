import ctypes
import os

library = ctypes.CDLL(os.environ["LIBPRIMES"])


def test_primes():
    assert [n for n in range(12) if library.is_prime(n)] == [2, 3, 5, 7, 11]


def test_squares():
    assert not library.is_prime(49)
