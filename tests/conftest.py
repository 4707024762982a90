# An installed lockstep loads its plugin by itself; one that is only on PYTHONPATH does not.
pytest_plugins = ["lockstep.testing.plugin"]
