"""`kernelgraft run` puts this folder on PYTHONPATH, so any module here would hide one of the user's."""
