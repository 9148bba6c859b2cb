"""Cases that run on a real Docker engine and on aenv. None has an expected value: Docker's result is that."""
