"""The commands put this folder first on `PYTHONPATH`, so that every Python child runs its `sitecustomize`."""
